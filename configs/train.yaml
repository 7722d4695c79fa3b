# For train.py: enrol the gallery, and calibrate the threshold on held-out subjects.
data:
  path: null # a manifest or a directory; null is the sample set
methods: [robust]
components: [200]
false_match_rate: 0.01
finetune:
  steps: 0 # above 0, learn the wavelets and the fusion weights first
