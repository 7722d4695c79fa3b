data:
  path: null
  layout: null
  root: null
  pattern: null
  signatures: []
  landmarks: auto
  detector_weights: null
  keep: {}
  max_light_angle: null
output: null
device: auto
seed: 0
resamples: 100
show_faces: null
sweep: {}
study: verification
methods: [pca, dgpca]
components: null
tests: null
protocol: enrolled
split:
  gallery_size: null
  repeats: 1
  column: null
  gallery: null
  tests: {}
  background: null
  people: null
pairs: null
degradations: []
kinds: {}
size: 32
frame: tight
equalize: true
light: null
bank: {scales: null, orientations: null, sigma: null, max_frequency: null, 
    stride: null, border: symmetric, output: magnitude, learnable: false, 
    wavelets: null}
features: null
subspace: null
classifier: {scorer: null, C: 10.0, loss: hinge, class_weight: null, whiten: 
    null, normalize: false}
fusion: null
model: null
wavelets: true
fmr: [0.01, 0.001]
threshold_from: null
group_by: null
save_scores: []
false_match_rate: 0.01
enrol: true
finetune: {steps: 0, people: 16, learning_rate: 0.01, checkpoint_every: 20, 
    resume: false}
