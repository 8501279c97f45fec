"""Every setting, with its default; `methods/` holds those of single recipes.

The other configs start from this one.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from grpo_jax import registry
from grpo_jax.memory.embedders import DEFAULT_EMBEDDER
from grpo_jax.reuse import AUDIT_RATE, ERROR_BUDGET
from grpo_jax.types import InputError


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.method = "grpo"  # Trains the model. "memento" trains a ranker of cases instead.

    config.model = model = ConfigDict()
    # A name on the Hugging Face Hub, NAME@REVISION, a folder, or "random:SHAPE".
    model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model.dtype = "float32"  # Or "bfloat16". Log-probs and optimiser state are always float32.
    model.lora_rank = 16  # 0 trains every weight.
    model.lora_alpha = 32.0
    model.context = 512  # The most tokens in a conversation.
    model.call_syntax = "auto"  # The model's own tool format if it has one, or else "compact".

    config.data = data = ConfigDict()
    data.name = "helpdesk"  # A module of `grpo_jax.recipes.suites`.
    data.path = ""
    data.web_path = ""  # HotpotQA: the questions for the web, and its pages.
    data.mail_path = ""  # SAGE: the mail beside the incident log.
    data.states = ""  # Incidents: states that we do not know, as "Neu=New,Geschlossen=Closed".
    data.search_url = ""  # A SearXNG server. Empty searches those pages in process.
    data.task_file = ""  # For your own task: Python with its tools, rewards and the like.
    data.mcp = ""  # An MCP server's command, or its URL and perhaps " --token_env=VARIABLE".
    data.sample = False  # Without a path, make up a little data of the same form.
    data.seed = 0  # Apart from the run's seed, so that reruns are tested on the same tasks.
    data.num_train = 2000
    data.num_validation = 96
    data.num_test = 300
    data.max_steps = 0  # Only problems that at most this many operations solve. 0 takes all.
    data.max_hits = 3  # Of a search in mail.
    data.read_chars = 240  # Of a mail that is read.
    data.max_rows = 5  # Of a query's result that the agent is shown.
    data.result_chars = 600  # Of a result from your own tools.
    data.tool_seconds = 10.0  # After which a query, a search or your own tool is given up.

    config.agent = agent = ConfigDict()
    agent.max_turns = 4
    agent.max_tokens = 32  # In one turn.
    agent.temperature = 1.0  # In training.
    agent.thinking = False
    agent.thinking_budget = placeholder(int)

    config.warm_start = warm_start = ConfigDict()
    warm_start.demonstrations = 48  # 0 leaves the warm start out.
    warm_start.kind = "format"  # Or "correct", or "remote": that model's successes.
    warm_start.run = ""  # A run's folder. This one branches from its weights instead.
    warm_start.checkpoint = "best"  # Or "latest", or a step that the run has kept.
    warm_start.epochs = 2
    warm_start.batch_size = 4
    warm_start.learning_rate = 1e-3

    config.grpo = grpo = ConfigDict()
    grpo.variant = "grpo"  # Or "dr_grpo", "dapo", "gspo", "cispo", "ppo".
    grpo.steps = 100
    grpo.groups_per_step = 4
    grpo.group_size = 8
    grpo.updates_per_batch = 1
    grpo.kl = 0.0  # The weight of the KL from the warm-started policy.
    grpo.min_std = 0.1  # Keeps a tiny gap in reward from becoming a full advantage.
    # The variant sets each of these that is left at None.
    grpo.clip_low = placeholder(float)
    grpo.clip_high = placeholder(float)
    grpo.average = placeholder(str)  # "sequence", "token" or "constant".
    grpo.divide_by_std = placeholder(bool)
    grpo.refills = placeholder(int)  # Rounds of replacing tied groups with fresh ones.

    config.ppo = ppo = ConfigDict()  # Under `grpo.variant="ppo"`. Its clip and KL are in `grpo`.
    ppo.discount = 1.0  # The discount for each sampled token.
    ppo.gae_lambda = 0.95  # GAE's lambda. 1 uses the whole return, and 0 only the next value.
    ppo.value_weight = 0.5  # The weight of the value loss.
    ppo.value_clip = 0.2  # How far a value may move from its estimate before the update.
    ppo.minibatches = 4  # Updates in each of the `grpo.updates_per_batch` passes over a batch.

    config.optimizer = optimizer = ConfigDict()  # AdamW.
    optimizer.learning_rate = 2e-4
    optimizer.schedule = "constant"  # Or "linear" or "cosine", down to a tenth.
    optimizer.warmup_steps = 0
    optimizer.b1 = 0.9
    optimizer.b2 = 0.99
    optimizer.weight_decay = 0.0
    optimizer.max_gradient_norm = 1.0

    config.reward = reward = ConfigDict()
    reward.weights = weights = ConfigDict()
    weights.ruler = 0.0
    weights.verifier = placeholder(float)  # None is what RULER leaves of 1.
    weights.length = placeholder(float)  # The penalty near `max_tokens`. None is the variant's.
    weights.bonus = 1.0  # SAGE's for skills, and AGILE's for advice.
    reward.judge = judge = ConfigDict()
    judge.model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    judge.base_url = ""  # An OpenAI-compatible endpoint. Empty runs the judge here.
    # The variable with its key. Empty sends OPENAI_API_KEY, but only to OpenAI or OPENAI_BASE_URL.
    judge.api_key_env = ""
    judge.rubric = ""
    judge.context = 2048  # Of a judge that runs here.
    judge.dtype = placeholder(str)  # Of that judge too. None is `model.dtype`.

    # Any OpenAI-compatible model: to evaluate, to demonstrate, or to write questions.
    config.remote = remote = ConfigDict()
    remote.model = ""
    remote.base_url = ""
    remote.api_key_env = ""  # As for the judge.
    remote.max_tokens = 2048  # In one turn, with its reasoning.

    config.eval = evaluation = ConfigDict()
    evaluation.every = 20  # Steps between validations. 0 validates never, and keeps the last.
    evaluation.temperature = 0.0  # Of validation and tests. 0 is greedy.
    evaluation.baselines = False  # Also test the untrained model, and SFT on correct episodes.

    config.reuse = reuse = ConfigDict()
    reuse.queries = 0  # The length of the stream that is served after training.
    reuse.concurrency = 32  # Queries served at once. 1 gives a single user's latency.
    reuse.error_budget = ERROR_BUDGET
    reuse.audit_rate = AUDIT_RATE
    reuse.embedder = DEFAULT_EMBEDDER  # Or "hashing", or "" for no memory.

    config.sandbox = sandbox = ConfigDict()  # The limits on Python that a model wrote.
    sandbox.seconds = 5.0  # The time for one call, without its waits in the queue and for tools.
    sandbox.memory_mb = 1024  # The address space of each process.
    sandbox.processes = 8  # The most processes and threads that an episode has at one time.
    sandbox.disk_mb = 16  # The size of an episode's /tmp.
    sandbox.output_chars = 600  # How much of a call's output the model is shown.
    sandbox.tool_calls = 1000  # The most tool calls that one call's code may make.
    sandbox.concurrency = 0  # Calls that run at once. 0 is three for each core.
    sandbox.max_open = 256  # Episodes that hold a process at once. Later ones wait.
    # Where isolation is unavailable, run the code anyway, with your files and your network.
    sandbox.allow_unisolated = False

    for method in registry.declared().values():  # Those in `configs/methods`.
        method.add_fields(config)

    # How the work is laid out. These change no result beyond rounding, so a resume may change them.
    config.system = system = ConfigDict()
    system.mesh = ConfigDict({"data": -1, "fsdp": 1, "tensor": 1})  # -1 takes the devices left.
    system.distributed = False  # Join the other hosts through `jax.distributed`.
    # A TPU slice, Slurm and Open MPI supply these three themselves.
    system.coordinator = placeholder(str)  # HOST:PORT of host 0.
    system.num_hosts = placeholder(int)
    system.host_id = placeholder(int)
    system.attention = "auto"  # The learner's: "fused" where there is a kernel, or else "blocks".
    system.remat = "elementwise"  # Or "full": a third more arithmetic for far less memory.
    system.microbatch_tokens = 1280  # The most on a device at once; fewer if memory is short.
    system.buckets = 5  # Microbatch shapes.
    system.max_batch = 32  # Episodes decoded at once.
    system.prefill_tokens = 128
    system.cache_slots = 0  # 0 sizes the KV cache from the device's memory.
    system.cache_block = 128  # Slots that the sampler's attention reads at once.
    system.checkpoint_every = 10  # Steps.
    system.checkpoint_minutes = 10.0
    system.cache_dir = "~/.cache/grpo_jax"  # Prepared data and compiled programs.
    return config


def variant(config: ConfigDict, name: str) -> ConfigDict:
    """`:smoke` has tiny random weights and needs no download. It checks the plumbing only."""
    if not name:
        return config
    if name != "smoke":
        raise InputError(f"This config has no variant {name!r}, only 'smoke'.")
    config.model.update(name="random:tiny", lora_rank=4, context=1024, dtype="float32")
    config.data.sample = True
    config.data.update(num_train=16, num_validation=4, num_test=4, max_hits=3, read_chars=240)
    config.agent.update(max_turns=2, max_tokens=16, thinking=False)
    config.warm_start.update(epochs=1, batch_size=4)
    config.warm_start.demonstrations = min(config.warm_start.demonstrations, 4)
    config.grpo.update(steps=3, groups_per_step=2, group_size=4)
    config.reward.judge.model = "random:tiny"
    config.eval.every = 2
    config.reuse.update(queries=min(config.reuse.queries, 8), embedder="hashing")
    config.system.update(microbatch_tokens=1024, buckets=1, attention="blocks", distributed=False)
    config.system.update(max_batch=4, prefill_tokens=128, cache_block=128, cache_slots=0)
    config.system.mesh.update(data=-1, fsdp=1, tensor=1)
    return config
