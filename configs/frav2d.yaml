# Serrano et al.'s six tests. FRAV2D needs a licence, and a manifest with eye positions in which
# four images per subject have the condition gallery, and four have each of these.
data: {path: frav2d/manifest.csv}
tests: [neutral, small-turn, large-turn, gestures, occlusion, top-light]
