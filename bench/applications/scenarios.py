"""The seeded list of scenarios: an application, a fault, a smaller second fault, and distractions."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from applications.catalogue import APPS, ROOTS, App
from applications.faults import KINDS, Fault
from applications.setups import EXPORTS, MOCK, REQUESTS, Provider, Service, Setup

HEALTHY = "healthy"
HEALTHY_REQUESTS = 80  # It takes more requests to show that a p95 is met than that it is missed.
SECOND_FAULTS = ("slow_stage", "gap", "long_prompts", "long_replies")
# Each server's first fault is in the model.
REAL = (
    ("miser", "support_rag", ("long_replies", "slow_stage", "repeats")),
    ("llama-server", "langchain_rag", ("changing_prefix", "retries", "slow_tail")),
    ("ollama", "guarded_chat", ("cold_start", "serial", "gap")),
)


@dataclass(frozen=True)
class Scenario:
    name: str
    kind: str
    cause: str
    lever: str | None
    metric: str
    fault: Fault
    baseline: Setup  # the application without any fault; its p95 sets the target
    held_out: bool

    @property
    def setups(self) -> tuple[Setup, Setup, Setup]:
        return self.baseline, self.fault.planted, self.fault.removed


def arrivals(server: str, rng: random.Random, count: int = REQUESTS) -> tuple[float, ...]:
    """Poisson at the mock. A real server gets nearly even gaps, so that its one thread builds no queue."""
    gaps = [rng.expovariate(1.0) if server == MOCK else rng.uniform(1.6, 2.4) for _ in range(count - 1)]
    return tuple(round(time, 3) for time in itertools.accumulate(gaps, initial=0.0))


def healthy(app: App, server: str) -> Setup:
    rng = random.Random(app.name)
    setup = Setup(
        app.name,
        seed=0,
        arrivals=arrivals(server, rng),
        services={name: Service(seconds) for name, (seconds, _) in app.services.items()},
        provider=Provider(prefill=rng.uniform(0.0005, 0.001), decode=rng.uniform(0.012, 0.022)),
        server=server,
        export=rng.choice(list(EXPORTS)),
        health_checks=app.front == "fastapi",
        background=3 if app.front in ROOTS else 0,
        **app.healthy,
    )
    if server == MOCK:
        return setup
    return replace(
        setup, provider=Provider(prefill=0.004, decode=0.01), system_tokens=40, document_tokens=12, reply_tokens=5
    )


def distracted(app: App, setup: Setup, extra: float, rng: random.Random) -> Setup:
    has_root = app.front in ROOTS
    return replace(
        setup,
        seed=rng.randrange(1 << 30),
        arrivals=arrivals(setup.server, rng),
        export=rng.choice(list(EXPORTS)),
        side=0.5 if has_root and rng.random() < 0.5 else 0,
        background=rng.uniform(0.5, 2.5) * extra if has_root and rng.random() < 0.6 else 0,
        health_checks=app.front == "fastapi" and rng.random() < 0.7,
    )


def planted(number: int, app: App, name: str, server: str, held_out: bool, draw: int) -> Scenario:
    rng, kind, baseline = random.Random(number + 1000 * draw), KINDS[name], healthy(app, server)
    extra = rng.uniform(2.4, 4.2)
    if server != MOCK and kind.cause != "application":
        extra *= 0.4  # Here the fault takes CPU time, and must be over before the next request.
    setup = distracted(app, baseline, extra, rng)
    others = [KINDS[other] for other in SECOND_FAULTS if KINDS[other].cause != kind.cause or other == "gap" != name]
    if server != MOCK:
        others = [KINDS["slow_stage" if name == "gap" else "gap"]]
    second = rng.choice([other for other in others if other.fits(app)])
    lesser = second.plant(app, setup, extra * rng.uniform(0.1, 0.25), rng)
    fault = kind.plant(app, lesser.planted, extra, rng)
    fault = replace(fault, sentence=f"{fault.sentence} The smaller fault is {second.plant.__name__}.")
    if kind.metric == "ttft":
        baseline = replace(baseline, stream=True)
    title = f"{number:03}-{app.name}-{name}" + ("" if server == MOCK else f"-{server}")
    return Scenario(title, name, kind.cause, kind.lever, kind.metric, fault, baseline, held_out)


def scenarios(draw: int = 0) -> Iterator[Scenario]:
    """A third of each kind is held out. Each draw has other applications, sizes and arrivals for the same kinds."""
    numbers = itertools.count(1)
    for name, kind in KINDS.items():
        apps = [app for app in APPS.values() if kind.fits(app)]
        random.Random(f"{name}{draw or ''}").shuffle(apps)
        for index, app in enumerate(itertools.islice(itertools.cycle(apps), kind.count)):
            yield planted(next(numbers), app, name, MOCK, held_out=index % 3 == 2, draw=draw)
    for row, (server, app_name, names) in enumerate(REAL):
        for index, name in enumerate(names):
            yield planted(next(numbers), APPS[app_name], name, server, held_out=index == row, draw=draw)
    for index, app in enumerate(list(APPS.values())[::2]):
        setup = replace(healthy(app, MOCK), arrivals=arrivals(MOCK, random.Random(index), HEALTHY_REQUESTS))
        fault = Fault(setup, setup, (), "Nothing is wrong.")
        title = f"{next(numbers):03}-{app.name}-{HEALTHY}"
        yield Scenario(title, HEALTHY, "none", None, "total", fault, setup, held_out=index % 3 == 2)
