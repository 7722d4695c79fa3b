# Labeled Faces in the Wild, View 2: set data.path to the directory with the images and the lists.
# protocol=lfw-dev runs View 1, which is the one to choose settings on.
# With train, it makes a model that enrols subjects later.
data: {path: lfw, layout: lfw}
protocol: lfw
methods: [wild]
frame: wide
components: [200]
enrol: false
