# Keil et al.'s own experiment. FRGC 2.0 needs a licence: set data.path to your copy.
study: image_size
data: {path: FRGC-2.0-dist, layout: frgc}
order: paper
people: 20
min_images: 26
draws: 10
