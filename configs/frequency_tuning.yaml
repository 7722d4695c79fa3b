# Noise masking: which spatial frequencies each method relies on. See docs/frequency-tuning.md.
study: frequency_tuning
data:
  path: null # a manifest or a directory; null is the sample set
methods: [pca, dgpca, pgpca]
size: 64 # the papers' wavelets are defined in pixels, for size 128
