# Serrano et al.'s tests 1 and 6. XM2VTS needs a licence: set data.path to your copy.
data: {path: xm2vts, layout: xm2vts}
split: {people: 100}
