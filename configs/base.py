"""Lists every setting, with its default and its meaning. The other configs start from this one.

`methods/` holds the settings that only one method reads. A field marked "plug-in" takes a
reference, `FILE.py:NAME` or `module:NAME`, or the object itself: see docs/try-your-own-idea.md.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import FieldReference, placeholder

from grpo_jax import registry
from grpo_jax.memory.embedders import DEFAULT_EMBEDDER
from grpo_jax.reuse import AUDIT_RATE, ERROR_BUDGET
from grpo_jax.types import InputError


def get_config() -> ConfigDict:
    """Returns the default config."""
    config = ConfigDict()
    config.seed = 0  # Seeds the adapter, the order of tasks and all sampling.
    # The training method: the name of one in `grpo_jax.methods`, or a plug-in.
    config.method = _plugin("grpo")  # (config, suite) -> Trainer
    # Your own fields, for your plug-ins. They need not be declared: --config.extra.beta=-0.5.
    config.extra = ConfigDict(type_safe=False)

    config.model = model = ConfigDict()
    # The policy: a name on the Hugging Face Hub, NAME@REVISION, a folder, or "random:SHAPE" for
    # random weights. docs/reference.md lists the families.
    model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # "float32", "bfloat16", or "auto": bfloat16 on a TPU and on GPUs from Ampere on, and float32 on
    # a CPU or a T4. Log-probs and optimiser state are always float32.
    model.dtype = "auto"
    model.lora_rank = 16  # The rank of the LoRA adapter. 0 trains every weight instead.
    model.lora_alpha = 32.0  # The adapter's output is scaled by alpha / rank.
    model.context = 512  # The maximum number of tokens in a conversation.
    # How tool calls are written. "auto" is the model's own format if it has one, or else "compact".
    model.call_syntax = "auto"

    config.data = data = ConfigDict()
    # The tasks: the name of a suite in `grpo_jax.tasks`, "own" for your prompts, or a plug-in.
    data.name = _plugin("helpdesk")  # (config) -> Suite
    # The suite's file or folder. "own" also reads a data set: a folder, hf:NAME or tfds:NAME.
    data.path = ""
    # For "own": the column that holds each field, as "prompt=context+question,reference=answer".
    data.columns = ""
    # For a data set: which splits, as "train=train[:5000],test=validation". Empty goes by name.
    data.splits = ""
    data.task_file = ""  # For "own": a Python file with your tools, rewards and system prompt.
    # For "own": an MCP server's command, or its URL and perhaps " --token_env=VARIABLE".
    data.mcp = ""
    # For "own": the URL of an OpenEnv server, and perhaps " --token_env=VARIABLE". Its environment
    # gives the tasks, the tools and the rewards.
    data.openenv = ""
    data.openenv_success = 1.0  # The least sum of an OpenEnv episode's rewards that is a success.
    data.web_path = ""  # For "enron_web": the HotpotQA file with the web's questions and pages.
    data.mail_path = ""  # The mail, for a suite whose `data.path` is an incident log.
    data.states = ""  # For "incidents": the log's own states, as "Neu=New,Geschlossen=Closed".
    data.search_url = ""  # A SearXNG server for web searches. Empty searches the pages in process.
    data.sample = False  # Without a path, use a little made-up data of the same form.
    data.seed = 0  # Seeds the splits. It is apart from `seed`, so reruns get the same test.
    data.num_train = 2000  # The maximum number of training tasks.
    data.num_validation = 96  # The maximum number of validation tasks, which choose the checkpoint.
    data.num_test = 300  # The maximum number of test tasks.
    data.max_steps = 0  # For "gsm8k": keep problems of at most this many operations. 0 keeps all.
    # For "gsm8k" in the compact call syntax: show one solved problem, and ask for another call
    # after an error. A small model then needs no warm start.
    data.worked_example = False
    data.max_hits = 3  # The number of results that a search shows.
    data.read_chars = 240  # The number of characters that reading a mail shows.
    # For "enron": the share of training tasks that ask in free words what a mail says.
    data.free_questions = 0.0
    # Whether the mail's `read` also takes words, and shows the passage that fits them. Free
    # questions need that, so None turns it on if `free_questions` is above 0.
    data.read_passages = placeholder(bool)
    data.max_rows = 5  # The number of rows that an SQL query shows.
    data.result_chars = 600  # The number of characters that a result of your own tools shows.
    data.tool_seconds = 10.0  # The time limit of a query, a search or a call to your own tool.
    # Your `agent(row, endpoint)` has hung once it has neither called the model nor returned for
    # this long. 0 is six times `tool_seconds`.
    data.agent_seconds = 0.0

    config.agent = agent = ConfigDict()
    agent.max_turns = 4  # The maximum number of the model's turns in an episode.
    agent.max_tokens = 32  # The maximum number of tokens in one turn.
    agent.temperature = 1.0  # The sampling temperature in training.
    agent.thinking = False  # Let a model that can think do so before each reply.
    agent.thinking_budget = placeholder(int)  # The tokens after which a thought is closed.

    # Supervised fine-tuning (SFT) on demonstrations, before reinforcement learning.
    config.warm_start = warm_start = ConfigDict()
    warm_start.demonstrations = 48  # The number of demonstrations. 0 skips the warm start.
    # What they show: "format" (well-formed, but right only by chance), "correct", "remote" (the
    # successes of the model in `remote`), or "memory" (what memory writes for that many tasks, from
    # a few correct ones, as under `grpo.guidance`).
    warm_start.kind = "format"
    # The most correct demonstrations of one family that the warm start, the SFT baseline and
    # guidance may have. They all get the same. None is no limit, and memory then starts from 2.
    warm_start.per_family = placeholder(int)
    # Your own demonstrations, in place of those: conversations in OpenAI's format, or a memory's
    # export. `demonstrations` is then the most to use, and 0 uses all.
    warm_start.path = ""
    warm_start.min_reward = 1.0  # A conversation there with a lower `reward` is not imitated.
    warm_start.tenant = ""  # Of an export with several tenants: the one to imitate, or "all".
    warm_start.run = ""  # Another run's folder. This run starts from its weights, without SFT.
    warm_start.checkpoint = "best"  # That run's checkpoint: "best", "latest" or a step it has kept.
    warm_start.epochs = 2  # The number of passes over the demonstrations.
    warm_start.batch_size = 4  # The number of demonstrations in one update.
    warm_start.learning_rate = 1e-3  # Adam's first learning rate, which falls linearly to 0.

    config.grpo = grpo = ConfigDict()
    grpo.variant = "grpo"  # The objective: "grpo", "dr_grpo", "dapo", "gspo", "cispo" or "ppo".
    grpo.steps = 100  # The number of training steps. Raise it to extend a finished run.
    # Stop the run if none of this many first steps has a gradient. 0 never stops.
    grpo.stop_without_gradient = 5
    grpo.groups_per_step = 4  # The number of tasks in one step.
    grpo.group_size = 8  # The number of attempts at each task.
    grpo.updates_per_batch = 1  # The number of passes over a step's trajectories.
    grpo.kl = 0.0  # The weight of the KL divergence from the warm-started policy.
    # How many updates the sampler may be behind. 0 is on-policy. With 1, the next step's rollouts
    # run while this step's slow tools, judge and update finish.
    grpo.staleness = 0
    # The cap of the importance weights that correct for the gap between sampler and learner. 0 does
    # not correct. None is 2, except on-policy in float32 on a CPU, where there is no real gap.
    grpo.importance_cap = placeholder(float)
    # The floor of the standard deviation that the built-in advantages divide by. It keeps a tiny
    # gap in reward from becoming a full advantage. 0 gives the usual formula.
    grpo.min_std = 0.1
    # For a group with no success, also train by cross-entropy on one verified trajectory: the
    # suite's own ("demonstrations"), or one that "memory" binds from stored successes.
    grpo.guidance = ""
    grpo.guidance_weight = 0.5  # The weight of that cross-entropy, beside the policy loss.
    grpo.guidance_tries = 64  # The most episodes that memory tries for one task.
    # Let memory also try tools that may have side effects. Set it only if each episode's tools
    # change nothing but that episode's own state.
    grpo.guidance_may_write = False
    # Draw more tasks from the families whose recent groups had both successes and failures.
    grpo.draw_by_family = False
    # Plug-ins. Empty keeps the variant's advantage and loss, and adds no stage.
    grpo.advantage = _plugin("")  # (one group's rewards) -> their advantages
    grpo.loss = _plugin("")  # (LossInputs) -> each token's loss
    grpo.stages = _plugin(())  # Each (Group) -> Group. They run once the rewards are mixed.
    # The variant sets each of these five that is left at None.
    grpo.clip_low = placeholder(float)  # The importance ratio is clipped below 1 - clip_low.
    grpo.clip_high = placeholder(float)  # The importance ratio is clipped above 1 + clip_high.
    # How token losses are averaged: within each "sequence" first, over every "token", or divided by
    # a "constant" length.
    grpo.average = placeholder(str)
    grpo.divide_by_std = placeholder(bool)  # Divide advantages by the group's standard deviation.
    grpo.refills = placeholder(int)  # Rounds of replacing groups whose advantages are all 0.

    config.ppo = ppo = ConfigDict()  # Under `grpo.variant="ppo"`. Its clip and KL are in `grpo`.
    ppo.discount = 1.0  # The discount for each sampled token.
    ppo.gae_lambda = 0.95  # GAE's lambda. 1 uses the whole return, and 0 only the next value.
    ppo.value_weight = 0.5  # The weight of the value loss.
    ppo.value_clip = 0.2  # How far a value may move from its estimate before the update.
    ppo.minibatches = 4  # Updates in each of the `grpo.updates_per_batch` passes over a batch.

    config.optimizer = optimizer = ConfigDict()
    # A plug-in in place of AdamW. It also gets b1, b2 and weight_decay if it has such parameters.
    optimizer.factory = _plugin("")  # (the learning rate's schedule) -> an optax optimiser
    optimizer.learning_rate = 2e-4  # The peak learning rate.
    optimizer.schedule = "constant"  # Or "linear" or "cosine", which fall to a tenth of the peak.
    optimizer.warmup_steps = 0  # The number of steps over which the rate rises to its peak.
    optimizer.b1 = 0.9  # The decay of Adam's first moment.
    optimizer.b2 = 0.99  # The decay of Adam's second moment.
    optimizer.weight_decay = 0.0  # AdamW's decoupled weight decay.
    optimizer.max_gradient_norm = 1.0  # Gradients are clipped to this global norm.

    # The reward is the weighted sum of these. If one is missing, the trajectory is not learnt from.
    config.reward = reward = ConfigDict()
    reward.weights = weights = ConfigDict()
    weights.ruler = 0.0  # The weight of the judge's score, which is from 0 to 1.
    weights.verifier = placeholder(float)  # The weight of the verifier's reward. None is 1 - ruler.
    # The weight of a penalty that falls to -1 as a turn nears `max_tokens`. None is the variant's.
    weights.length = placeholder(float)
    weights.bonus = 1.0  # The weight of the method's own bonus, if it has one.
    reward.judge = judge = ConfigDict()
    # The judge: its name on the server, or a Hugging Face name or folder.
    judge.model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    judge.base_url = ""  # The judge's OpenAI-compatible endpoint. Empty runs it locally.
    # The variable with its key. Empty sends OPENAI_API_KEY, but only to OpenAI or OPENAI_BASE_URL.
    judge.api_key_env = ""
    judge.rubric = ""  # What makes an attempt good. Empty is the suite's rubric, or a general one.
    # How a local judge ranks attempts: by its "verdict" of Yes or No, or by the "likelihood" that
    # it would give the same answer. The second suits only answers of a few words from a tool.
    judge.scoring = "verdict"
    judge.context = 2048  # The maximum number of tokens that a local judge reads.
    judge.dtype = placeholder(str)  # A local judge's dtype. None is `model.dtype`.

    # An OpenAI-compatible model to evaluate, to demonstrate, or to write questions.
    config.remote = remote = ConfigDict()
    remote.model = ""  # Its name on the server.
    remote.base_url = ""  # Its endpoint.
    remote.api_key_env = ""  # The variable with its key, as for the judge.
    remote.max_tokens = 2048  # The maximum number of tokens in one turn, with its reasoning.

    config.eval = evaluation = ConfigDict()
    evaluation.every = 20  # The steps between validations. 0 never validates, and keeps the last.
    evaluation.temperature = 0.0  # The temperature of validation and tests. 0 is greedy.
    evaluation.baselines = False  # Also test the untrained model, and SFT on correct episodes.

    # The run's memory, and the trial of reusing it after training.
    config.reuse = reuse = ConfigDict()
    reuse.queries = 0  # The number of fresh queries that the trial serves. 0 skips it.
    reuse.concurrency = 32  # The number of queries served at once. 1 gives a single user's latency.
    reuse.error_budget = ERROR_BUDGET  # The share of reused answers that may be wrong.
    reuse.audit_rate = AUDIT_RATE  # The share of reusable queries that go to the model as a check.
    reuse.embedder = DEFAULT_EMBEDDER  # The model that embeds queries, "hashing", or "" for none.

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
    # The number of devices along each axis of the mesh. -1 takes the devices that are left.
    system.mesh = ConfigDict({"data": -1, "fsdp": 1, "tensor": 1})
    system.distributed = False  # Join the other hosts through `jax.distributed`.
    # A TPU slice, Slurm and Open MPI supply the next three themselves.
    system.coordinator = placeholder(str)  # The HOST:PORT of host 0.
    system.num_hosts = placeholder(int)  # The number of hosts.
    system.host_id = placeholder(int)  # This host's number, from 0.
    # "auto" attends with cuDNN's or the TPU's kernels wherever there are some. "blocks" keeps the
    # learner and the sampler to plain XLA. "fused" insists on a kernel in the learner.
    system.attention = "auto"
    # What the backward pass computes again. "elementwise" keeps each projection's output. "full"
    # keeps only each layer's input: a third more arithmetic, for far less memory. "auto" takes the
    # first if a whole conversation then fits.
    system.remat = "auto"
    # On one CPU device, let the update read the sampler's activations in place of its own forward
    # products. It is off by default: the gradient then depends on the sampler's rounding, and so
    # on how requests were batched, and a resumed run no longer equals the original bit for bit.
    system.reuse_forward = False
    # The maximum number of tokens in one prefix tree. It is lowered if memory is short.
    system.microbatch_tokens = 1280
    system.buckets = 5  # The number of microbatch shapes: more compilation for less padding.
    # The episodes that each data-parallel shard of the mesh decodes at once. The others wait.
    system.max_batch = 32
    system.prefill_tokens = 128  # The number of prompt tokens that the sampler reads at once.
    # The tokens in each shard's KV cache, if memory allows. 0 is max_batch * model.context.
    system.cache_slots = 0
    system.cache_block = 128  # The cache slots that XLA's attention reads at once, off a GPU.
    # The most tokens that the sampler guesses ahead for a row, and checks in one pass. 0 is none.
    system.draft_tokens = 7
    system.checkpoint_every = 10  # The steps between checkpoints.
    system.checkpoint_minutes = 10.0  # A step also saves one if the last is older than this.
    system.cache_dir = "~/.cache/grpo_jax"  # Holds prepared data, judgements and compiled programs.
    return config


def learn_from_memory(config: ConfigDict, trajectories: int) -> None:
    """Sets the recipe for tasks of several steps, which needs two demonstrations of each family.

    Memory writes that many `trajectories` for the warm start, and then guides GRPO.
    """
    config.warm_start.update(kind="memory", per_family=2, demonstrations=trajectories, epochs=1)
    polish(config, guidance="memory")


def polish(config: ConfigDict, guidance: str) -> None:
    """Sets GRPO to follow a warm start that already solves most tasks.

    Many small groups find the few tasks with something to teach. With no KL, the other groups cost
    no update, and a step in which every attempt succeeds is no fault.
    """
    config.grpo.update(guidance=guidance, draw_by_family=True, groups_per_step=8, group_size=4)
    config.grpo.update(kl=0.0, stop_without_gradient=0)
    config.optimizer.learning_rate = 1e-4


def on_granite(config: ConfigDict) -> None:
    """Sets the model to Granite 350M, with the rates that suit it.

    It needs far fewer demonstrations than SmolLM2. Its own call syntax would double the tokens.
    Call this after `polish`, which sets SmolLM2's rate.
    """
    config.model.update(name="ibm-granite/granite-4.0-350m", call_syntax="compact", context=640)
    config.warm_start.learning_rate = 5e-4
    config.optimizer.learning_rate = 3e-5  # At 1.5e-4, one update breaks its calls.


def on_large_gpu(config: ConfigDict, model: str, context: int) -> None:
    """Sets the model, and the rates and sizes that suit a large one on an 80 GB GPU."""
    config.model.update(name=model, context=context)
    config.warm_start.learning_rate, config.optimizer.learning_rate = 1e-4, 1e-5
    config.system.update(microbatch_tokens=context, buckets=4, cache_slots=0)
    config.system.update(max_batch=64, prefill_tokens=1024, cache_block=2048)


def variant(config: ConfigDict, name: str) -> ConfigDict:
    """Returns a variant of `config`. "smoke" has tiny random weights, and needs no download."""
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
    config.grpo.stop_without_gradient = 0  # Random weights never succeed.
    config.reward.judge.model = "random:tiny"
    config.eval.every = 2
    config.reuse.update(queries=min(config.reuse.queries, 8), embedder="hashing")
    config.system.update(microbatch_tokens=1024, buckets=1, attention="blocks", distributed=False)
    config.system.update(max_batch=4, prefill_tokens=128, cache_block=128, cache_slots=0)
    config.system.mesh.update(data=-1, fsdp=1, tensor=1)
    return config


def _plugin(default: object) -> FieldReference:
    """Returns a field to which a function may be assigned, as well as text."""
    return FieldReference(default, field_type=object)
