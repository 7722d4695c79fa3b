# The EER of each of the 40 wavelets alone: figures 6 to 8 of Serrano et al.
study: wavelets
components: [200]
