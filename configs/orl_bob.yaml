# bob.bio.face's protocol for ORL: 20 subjects enrol with five images, and 20 are background.
# For all 400 images, add data.path=DIRECTORY data.layout=orl.
methods: [pca, dgpca, pgpca, robust]
components: [200]
wavelets: false
split:
  column: image
  gallery: [2, 4, 5, 7, 9]
  tests: {probe: [1, 3, 6, 8, 10]}
  background: [s1, s2, s5, s6, s10, s11, s12, s14, s16, s17, s20, s21, s24, s26, s27, s29, s33, s34, s36, s39]
