"""How a benchmark reports a target."""


def target(text, figure, met):
    print(f"{'PASS' if met else 'MISS'}  {text}: {figure}", flush=True)
