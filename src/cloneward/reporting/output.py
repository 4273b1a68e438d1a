from cloneward.reporting.page import write_for_pipeline as write_for_pipeline
from cloneward.reporting.page import write_result as write_result
