# Keil et al., with controls: separability at every side from 8 to 40, and more sparsely above.
study: image_size
data:
  path: null # a manifest or a directory; null is the sample set
order: window_last # or paper
people: null # null selects all subjects with at least min_images images
min_images: 4
draws: 3
