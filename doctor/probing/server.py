from doctor.facts import Request, Warmup


def question_running_server(request: Request, progress: object) -> Warmup:
    raise NotImplementedError
