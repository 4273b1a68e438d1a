from cloneward.options.commands import DEFAULT_PROBES as DEFAULT_PROBES
