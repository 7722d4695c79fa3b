# An ablation of Parallel Gabor PCA: each variant changes one stage.
methods:
  - pgpca
  - {name: 8 wavelets, base: pgpca, bank: {scales: 2, orientations: 4}}
  - {name: Tan-Triggs, base: pgpca, light: tan-triggs}
  - {name: cosine, base: pgpca, scorer: cosine}
  - {name: median, base: pgpca, fusion: median}
  - {name: pixels, base: pgpca, features: pixels}
components: [10, 20, 40, 80, all]
wavelets: false
