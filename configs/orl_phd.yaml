# The protocol of Štruc's PhD toolbox for ORL. The test's HTER uses the evaluation's threshold.
# For all 400 images, add data.path=DIRECTORY data.layout=orl.
methods:
  - pca
  - dgpca
  - pgpca
  - robust
  - {name: gabor-kpca, base: dgpca, subspace: kpca, scorer: cosine}
  - {name: tt-gabor-kfa, base: dgpca, light: tan-triggs, subspace: kfa, scorer: cosine}
components: [200]
wavelets: false
split:
  column: image
  gallery: [1, 2, 3]
  tests: {evaluation: [4, 5, 6], test: [7, 8, 9, 10]}
threshold_from: evaluation
