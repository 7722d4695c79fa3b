# Serrano et al. in full: pca, fgpca, dgpca and pgpca at 10 to 200 components on every test, and
# each wavelet alone. docs/config.md lists all keys.
study: verification
data:
  path: null # a manifest or a directory; null is the sample set
protocol: enrolled # or strangers
