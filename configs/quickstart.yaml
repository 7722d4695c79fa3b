# Parallel Gabor PCA on the sample faces: four gallery images and six probes per subject.
methods: [pgpca]
components: [10, 20, 40, 80, all]
wavelets: false
