from cloneward.options.commands import CompareOptions as CompareOptions
from cloneward.options.commands import HardenOptions as HardenOptions
