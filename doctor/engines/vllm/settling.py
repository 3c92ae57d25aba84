"""Options whose reading depends on the release, which is not yet known when the command is parsed."""

from doctor.engines.vllm.behaviour import VllmDeploy


def settled(deploy: VllmDeploy) -> VllmDeploy:
    """What the command states outright always wins."""
    behaviour, launch = deploy.behaviour, deploy.request.launch
    implied = dict.fromkeys(deploy.options.false_in_file if behaviour.reads_false_in_file else (), False)
    if behaviour.tower_flag_enables_lora and launch and "--enable-tower-connector-lora" in launch.flags:
        implied.setdefault("lora", True)
    return deploy.with_options(**{name: value for name, value in implied.items() if name not in deploy.request.options})
