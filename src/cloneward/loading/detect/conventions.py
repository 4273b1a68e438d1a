from cloneward.loading.detect.candidates import scalings as scalings
