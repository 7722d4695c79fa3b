# Keil et al.'s 20 subjects with more than 25 images, from the cropped Extended Yale B.
# Give data.path, and data.layout=yaleb for the directory as published.
study: image_size
data:
  max_light_angle: 50.5
  landmarks: {reye: [33, 46], leye: [131, 46], mouth: [82, 148]} # of the 168x192 crops
order: paper
people: 20
min_images: 26
