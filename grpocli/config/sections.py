"""Every flag, declared once. The CLI, config.json and the flag reference derive from these fields."""

from dataclasses import dataclass
from typing import Literal

from grpocli.config.flag import OnResume, flag

FREE, FORK, FIXED = OnResume.FREE, OnResume.FORK, OnResume.FIXED
_HUGE = 1e30  # bounds that meet float32 tensors must fit one

Preset = Literal["drgrpo", "grpo", "gspo", "dapo", "cispo", "rloo", "ppo", "scalerl", "sapo", "maxrl", "distill", "sft"]
AdvantageName = Literal["centred", "standardised", "leave_one_out", "gae", "batch_standardised", "maxrl", "pass_at_k"]
Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "geometric_mask"]
AnswerFormat = Literal["boxed", "answer_tags", "hashes", "answer_line", "last_number"]


@dataclass(frozen=True)
class ModeConfig:
    """The flags that choose what the command does."""

    demo: bool = flag(False, "A complete small run on generated problems; other flags override it.")
    demo_task: Literal["arithmetic", "pictures"] = flag(
        "arithmetic", "What --demo teaches: sums, also with --tool python, or counting circles."
    )
    print_plan: bool = flag(False, "Check the flags, print batch sizes, objective and memory estimate, and exit.")
    eval_only: bool = flag(False, "Evaluate --pretrain and exit.", on_resume=FIXED)
    grade_file: str | None = flag(None, "Grade rows of {response, answer, optional question}; print JSON lines.")
    dry_run: bool = flag(False, "Test memory with two steps on made-up sequences; saves no model.", on_resume=FIXED)
    dry_run_prompt_len: int = flag(1024, "Prompt tokens in a dry run.", at_least=1)
    dry_run_response_len: int = flag(1024, "Response tokens in a dry run.", at_least=1)
    check_cluster: bool = flag(False, "Test this machine or allocation on models made on the spot, and exit.")
    strict: bool = flag(
        False, "With --print_plan: exit 2 if the run will not fit, or its model, data or vLLM is missing."
    )
    gpu_memory: float | None = flag(
        None, "With --print_plan: plan for GPUs of this many GiB.", at_least=1, at_most=4096
    )
    eval_run: str | None = flag(None, "Evaluate each saved step of this run; --eval_only --pretrain RUN sets it.")
    flags_from: str | None = flag(None, "Start from this run folder's flags and seed; other flags override them.")
    default: tuple[str, ...] = flag((), "NAME=VALUE: a flag that yields to --preset, for recipes. Repeatable.")
    compare: str | None = flag(None, "Run folders or globs, separated by commas: print a table, and write a page.")
    compare_out: str = flag("compare.html", "Where --compare writes its page, with the table beside it as CSV.")
    export_sft: str | None = flag(None, "With --eval_only: write the correct responses to this file, as conversations.")
    explain: bool = flag(False, "With --grade_file: add why each wrong answer differs from its gold.")


@dataclass(frozen=True)
class ModelConfig:
    """The flags that name the models and choose their precision and kernels."""

    pretrain: str = flag("", "Hub id or folder of the model to train, or of a LoRA adapter to continue. Required.")
    revision: str | None = flag(None, "The hub commit, branch or tag of --pretrain.", on_resume=FREE)
    ref_pretrain: str | None = flag(None, "Reference model for the KL terms; --pretrain if unset.")
    critic_pretrain: str | None = flag(None, "Backbone of PPO's value model; --pretrain if unset.")
    tokenizer: str | None = flag(None, "Hub id or folder of the tokenizer; --pretrain if unset.")
    bf16: bool | None = flag(None, "Compute in bfloat16; if unset, on for a GPU and off for a CPU.", on_resume=FREE)
    fp16: bool = flag(False, "Compute in float16 with loss scaling.", on_resume=FREE)
    flash_attn: bool = flag(True, "Use torch's own flash attention on CUDA in half precision.", on_resume=FREE)
    gradient_checkpointing: bool | None = flag(
        None, "Recompute every layer in backward; if unset, only as many as memory demands.", on_resume=FREE
    )
    lora_rank: int = flag(0, "Rank of the LoRA adapters; 0 trains all weights.", at_least=0, at_most=2**16)
    lora_alpha: int = flag(16, "LoRA's scale is alpha / rank.", at_least=1)
    lora_dropout: float = flag(0.0, "Dropout on the adapters' input.", at_least=0, below=1)
    target_modules: str = flag(
        "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj", "Layers that LoRA adapts, or all-linear."
    )
    compile: bool | None = flag(
        None,
        "Fuse elementwise work with torch.compile, and give the torch sampler CUDA graphs; if unset, only on a GPU.",
        on_resume=FREE,
    )
    fp32_head: bool = flag(False, "Compute logits in float32, in the learner and the sampler.", on_resume=FREE)
    trust_remote_code: bool = flag(False, "Run the Python code that comes with a model.", on_resume=FREE)


@dataclass(frozen=True)
class ClusterConfig:
    """The flags that choose the devices and connect the nodes."""

    device: Literal["auto", "cuda", "cpu"] = flag("auto", "Where to run; auto prefers CUDA.")
    gpus: int | None = flag(None, "Ranks per node; if unset, every visible GPU or one CPU rank.", at_least=1)
    num_groups: int = flag(1, "Number of nodes, when neither Slurm nor torchrun starts them.", at_least=1)
    group_rank: int = flag(0, "This node's index among them.", at_least=0)
    master_addr: str | None = flag(None, "Address of node 0.")
    master_port: int | None = flag(None, "Port on node 0; a one-node run picks a free one.", at_least=1, at_most=65535)
    stall_timeout: float = flag(3600.0, "Give up after this many seconds without progress; 0 is never.", at_least=0)


@dataclass(frozen=True)
class SamplerConfig:
    """The flags that choose the sampler and size it."""

    sampler: Literal["auto", "vllm", "torch"] = flag("auto", "auto is vLLM on CUDA when installed, else torch.")
    vllm_sleep: bool | None = flag(
        None, "Free vLLM's memory while the learner trains; planned if unset.", alias="sleep"
    )
    vllm_gpu_ratio: float | None = flag(
        None, "Share of each GPU's total memory that vLLM takes; planned if unset.", above=0, below=1
    )
    enable_prefix_caching: bool = flag(True, "Let vLLM compute shared prompt prefixes once.")
    max_model_len: int | None = flag(None, "Context limit in tokens; the model's own if unset.", at_least=2)
    num_gpus_per_actor: int = flag(1, "vLLM's tensor parallelism.", at_least=1)
    sampler_cache_gib: float | None = flag(
        None, "GiB of KV cache for the torch sampler, or for vLLM on a CPU; planned if unset.", above=0
    )
    sync_params_every: int = flag(1, "Send weights to vLLM every N steps.", at_least=1, on_resume=FORK)
    vllm_args: str | None = flag(None, "JSON object of further arguments for vLLM's engine.")


@dataclass(frozen=True)
class EngineConfig:
    """The flags that trade the learner's memory for time."""

    zero_stage: Literal[0, 1, 2, 3] = flag(
        2, "DeepSpeed's ZeRO stage; if unset, 1 where that saves reductions and fits."
    )
    adam_offload: bool | None = flag(None, "Keep the optimiser on the CPU; planned if unset.")
    swap_optimizer: bool | None = flag(None, "Move optimiser state to the CPU only while generating; planned if unset.")
    ref_offload: bool | None = flag(
        None,
        "Keep frozen weights on the CPU while they are not needed: a reference, a teacher, and LoRA's base while vLLM"
        " generates; planned if unset.",
    )
    grad_accum_dtype: Literal["fp32", "bf16", "fp16"] = flag("fp32", "Precision in which gradients are summed.")
    train_batch_size_per_device: int | None = flag(
        None, "Sets the token budget to N sequences of full length.", at_least=1
    )
    max_tokens_per_device: int = flag(0, "The token budget of one forward pass; 0 plans it.", at_least=0)


@dataclass(frozen=True)
class DataConfig:
    """The flags that turn rows into prompts."""

    prompt_data: str | None = flag(
        None, "Files, folders or hub ids (config@repo), separated by commas.", on_resume=FORK
    )
    encoding: str | None = flag(None, "Of text files that are not UTF-8 and have no byte-order mark.", on_resume=FREE)
    train_split: str = flag("train", "Split to train on.", on_resume=FORK)
    input_key: str | None = flag(None, "Question column, dotted if nested; detected if unset.", on_resume=FORK)
    output_key: str | None = flag(None, "Answer column, dotted if nested; detected if unset.", on_resume=FORK)
    max_train: str | None = flag(None, "Use the first N rows: one count, or one per source.", on_resume=FORK)
    dedup: bool = flag(False, "Keep only the first row of each repeated question.", on_resume=FORK)
    num_prompt_epoch: int = flag(1, "Passes over the prompts.", at_least=1, on_resume=FREE)
    prompt_max_length: int = flag(1024, "Longer prompts, in tokens, are dropped from training.", at_least=1)
    prompt_template: str = flag(
        "auto", "auto, chat, qwen_math, qwen3, r1, r1_distill_qwen, plain, no, or a text file holding {question}."
    )
    system_prompt: str | None = flag(None, "System message for the chat template.")
    chat_template_kwargs: str | None = flag(None, "JSON object of variables for the chat template.")
    val_size: float | None = flag(None, "Hold out N problems, or a share, as the benchmark validation.", above=0)
    data_weights: str | None = flag(
        None, "Each source's share of the prompts, such as 0.3,0.7; by size if unset.", on_resume=FORK
    )
    drop_unreliable_golds: bool = flag(
        False, "Do not train on rows whose gold is prose that no rule can grade.", on_resume=FORK
    )
    system_key: str | None = flag(None, "Column with each row's own system message.", on_resume=FORK)
    instruction_key: str | None = flag(None, "Column whose text goes before the question.", on_resume=FORK)
    continue_final_message: bool = flag(False, "Continue a closing assistant message, which is otherwise left out.")
    solution_key: str | None = flag(
        None,
        "Column of worked solutions, as text or messages, for --hints and --preset sft; detected if unset.",
        on_resume=FORK,
    )
    image_key: str | None = flag(None, "Column of pictures; detected if unset.", on_resume=FORK)
    max_image_tokens: int | None = flag(
        None, "Most tokens for one picture; if unset, pictures shrink to fit --prompt_max_length.", at_least=16
    )


@dataclass(frozen=True)
class RolloutConfig:
    """The flags that decide which responses a step samples, and how."""

    rollout_batch_size: int = flag(128, "Prompts per step, over all ranks.", at_least=1)
    num_samples: int = flag(2, "Responses per prompt.", at_least=1)
    temperature: float = flag(1.0, "Sampling temperature; the learner's log-probs use it too.", at_least=0)
    top_p: float = flag(1.0, "Sample from the likeliest tokens holding this mass.", above=0, at_most=1)
    top_k: int = flag(-1, "Sample from the N likeliest tokens; -1 is off.", at_least=-1)
    generate_max_length: int = flag(512, "Most tokens in a response.", at_least=1)
    stop: str | None = flag(None, "Text that ends a response, or a JSON list of such texts.")
    dynamic_sampling: Literal["off", "filter", "refill"] = flag(
        "off", "Drop groups without signal (filter), and replace them (refill)."
    )
    resample_cap: int = flag(3, "Most extra sampling rounds in a step.", at_least=0)
    fast: bool = flag(False, "Reach an accuracy sooner, by the best measured schedule; other flags override it.")
    partial_rollouts: bool = flag(False, "Keep the sampler full, and carry unfinished responses to the next step.")
    max_staleness: int = flag(
        8, "Most steps that a group is carried for; 1 with a length limit of up to 512.", at_least=0
    )
    rollouts_in_flight: int | None = flag(
        None, "With --partial_rollouts: the responses that each replica keeps going; worked out if unset.", at_least=1
    )
    prompt_selection: Literal["uniform", "history"] = flag(
        "uniform", "history mostly skips the prompts that keep giving no signal."
    )
    retire_above: float | None = flag(
        None, "Stop sampling a problem once a visit reaches this pass rate.", above=0, at_most=1
    )
    thinking_budget: int | None = flag(None, "Close a response's thinking for it after N tokens.", at_least=1)
    renormalise: bool = flag(False, "Train the policy as sampled: normalised over what --top_k and --top_p keep.")
    hints: bool = flag(False, "Begin most training responses with the first part of the row's worked solution.")

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0

    @property
    def staleness_limit(self) -> int:
        return self.max_staleness if self.partial_rollouts else 0


@dataclass(frozen=True)
class RewardConfig:
    """The flags that turn responses into rewards."""

    answer_format: AnswerFormat = flag("boxed", "Where a response states its answer; if unset, as the prompts ask.")
    correct_reward: float = flag(1.0, "Reward for a correct answer.")
    incorrect_reward: float = flag(0.0, "Reward for anything else.")
    reward_scale: float = flag(1.0, "Factor on the graders' rewards.", above=0)
    non_stop_fixed_reward: float | None = flag(None, "Reward that replaces a truncated response's.")
    non_stop_penalty: float = flag(0.0, "Lower a truncated response's reward by this much, whatever its sign.")
    overlong_buffer: int = flag(0, "Ramp a penalty from 0 to 1 over the last N allowed tokens.", at_least=0)
    reward_fn: tuple[str, ...] = flag(
        (), "math, file.py:name or module:name, with any @weight; SOURCE= before it names one source. Repeatable."
    )
    env: str | None = flag(
        None, "A class with reset and step, as file.py:name, whose rewards are summed.", on_resume=FIXED
    )
    process_reward: str | None = flag(None, "Step rewards from: arithmetic, file.py:name, or a reward model.")
    process_separator: str = flag("\\n\\n", "Text between steps; \\n and \\t are understood.")
    grader_timeout: float = flag(2.0, "CPU seconds for one symbolic comparison.", above=0, at_most=1e8, on_resume=FREE)
    max_silent_steps: int = flag(
        10, "Stop after N steps in a row without signal; 0 is off.", at_least=0, on_resume=FREE
    )
    accuracy_from: str | None = flag(
        None,
        "What counts as correct: math, or a reward's name; SOURCE= before it names one source. Repeatable.",
        accumulates=True,
    )
    reward_inputs: Literal["text", "messages"] = flag("text", "How plug-ins get prompts and completions.")

    @property
    def pass_mark(self) -> float:
        return (self.correct_reward + self.incorrect_reward) / 2


@dataclass(frozen=True)
class ToolConfig:
    """The flags that let the model call tools."""

    tool: tuple[str, ...] = flag((), "A tool that the model may call: python, file.py:name or module:name. Repeatable.")
    tool_format: Literal["auto", "native", "fenced"] = flag(
        "auto", "auto is the model's own calls where its template has them, and Python in fenced blocks."
    )
    max_turns: int = flag(8, "Most turns that the model has in one response.", at_least=1, on_resume=FORK)
    tool_timeout: float = flag(5.0, "CPU seconds for one run of Python code.", above=0, at_most=1e5, on_resume=FORK)
    max_tool_output: int = flag(512, "Most tokens in a tool's result.", at_least=16, on_resume=FORK)


@dataclass(frozen=True)
class ObjectiveConfig:
    """The flags that turn rewards into a loss."""

    preset: Preset | None = flag(
        None, "A paper's settings, or sft to train on the rows' solutions; other flags override them."
    )
    advantage: AdvantageName = flag(
        "centred", "How rewards become advantages; gae trains a value model.", takes_plugin=True
    )
    loss_aggregation: Literal["sequence", "constant", "token", "prompt"] = flag(
        "constant", "Divide by each response's length, the length limit, all tokens, or each group's."
    )
    surrogate: Literal["clipped", "cispo", "reinforce", "sapo", "dppo"] = flag(
        "clipped", "The per-token policy objective.", takes_plugin=True
    )
    importance_sampling_level: Literal["token", "sequence"] = flag("token", "One ratio per token or per response.")
    epsilon: float = flag(0.2, "The ratio is clipped below 1 - epsilon.", alias="cliprange", at_least=0, at_most=_HUGE)
    epsilon_high: float | None = flag(
        None, "And above 1 + epsilon_high; --epsilon if unset.", at_least=0, at_most=_HUGE
    )
    tis_c: float | None = flag(
        2.0,
        "Cap on the learner/sampler correction; 8 for short partial rollouts, and None turns it off.",
        above=0,
        at_most=_HUGE,
    )
    beta: float = flag(0.1, "Weight of the KL term in the loss.", at_least=0)
    kl_estimator: Literal["k3", "k3_ratio"] = flag("k3", "The KL term: plain, or times the ratio.")
    kl_penalty_coef: float = flag(0.0, "Weight of the KL penalty on each token's reward.", at_least=0)
    ref_update_steps: int = flag(0, "Copy the policy into the reference every N steps; 0 is never.", at_least=0)
    process_reward_weight: float = flag(1.0, "Weight of the step rewards' advantage.", at_least=0)
    outcome_weight: float = flag(1.0, "Weight of the outcome's advantage; 0 leaves only step rewards.", at_least=0)
    ignore_no_eos: bool = flag(False, "Mask the loss of truncated responses.")
    gamma: float = flag(1.0, "PPO's discount.", at_least=0, at_most=1)
    lam: float = flag(1.0, "GAE's lambda.", at_least=0, at_most=1)
    vf_coef: float = flag(1.0, "Weight of the value loss.", at_least=0)
    cliprange_value: float = flag(0.2, "How far a value may move from its old estimate.", at_least=0)
    whiten_adv: bool = flag(False, "Standardise PPO's advantages over the rollout.")
    max_logprob_gap: float | None = flag(
        None, "Stop above this mean sampler-learner gap; set by precision if unset.", above=0, on_resume=FREE
    )
    sampler_correction: Correction = flag(
        "token_truncate", "How learner/sampler ratios are bounded; sequence_truncate for short partial rollouts."
    )
    correction_band: str | None = flag(
        None, "LOW,HIGH: 0.5,5 for token_mask and 0.99,1.01 for geometric_mask if unset."
    )
    entropy_coef: float = flag(0.0, "Weight of the entropy bonus.", at_least=0, at_most=_HUGE)
    dual_clip: float | None = flag(
        None, "Bound a negative advantage's ratio at this; usually 3.", above=1, at_most=_HUGE
    )
    pass_k: int | None = flag(None, "The k of --advantage pass_at_k; half of --num_samples if unset.", at_least=1)
    teacher: str | None = flag(None, "Hub id or folder of a model to distil from, on the policy's own samples.")
    distill_coef: float = flag(1.0, "Weight of the teacher's log-ratio in each token's advantage.", above=0)

    @property
    def upper_epsilon(self) -> float:
        return self.epsilon if self.epsilon_high is None else self.epsilon_high

    @property
    def imitates(self) -> bool:
        """Whether the data gives the responses, so that only evaluations are sampled."""
        return self.preset == "sft"

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def has_reference(self) -> bool:
        return self.beta > 0 or self.kl_penalty_coef > 0


@dataclass(frozen=True)
class OptimiserConfig:
    """The flags that size the updates and set up AdamW."""

    train_batch_size: int = flag(128, "Responses per update, over all ranks.", at_least=1)
    steps_per_generation: int | None = flag(None, "Updates per pass; sets --train_batch_size.", at_least=1)
    num_ppo_epochs: int = flag(1, "Passes over each rollout.", alias="num_iterations", at_least=1)
    max_steps: int | None = flag(None, "Stop after N steps, if the epochs last so long.", at_least=1, on_resume=FREE)
    learning_rate: float = flag(
        5e-7, "AdamW's peak learning rate; a preset's is ten times higher for LoRA.", at_least=0
    )
    critic_learning_rate: float = flag(9e-6, "The same for PPO's value model.", at_least=0)
    lr_scheduler: Literal["cosine_with_min_lr", "constant", "polynomial"] = flag(
        "cosine_with_min_lr", "Cosine to a tenth, constant, or linear to a tenth."
    )
    lr_warmup_ratio: float = flag(0.03, "Share of updates that warm up; none with constant.", at_least=0, at_most=1)
    adam_beta_1: float = flag(0.9, "AdamW's first decay.", at_least=0, below=1)
    adam_beta_2: float = flag(0.95, "AdamW's second decay.", at_least=0, below=1)
    l2: float = flag(0.0, "Weight decay, on matrices only.", at_least=0)
    max_norm: float = flag(1.0, "Clip the gradient to this norm; 0 is off.", at_least=0)
    seed: int = flag(42, "Seeds the data order, the samples and new weights.", at_least=0, below=2**32, on_resume=FIXED)
    rnd_seed: bool = flag(False, "Draw the seed once and record it; the later of this and --seed wins.", on_resume=FREE)
    adam_eps: float = flag(1e-8, "AdamW's epsilon.", at_least=1e-30)
    lr_warmup_steps: int | None = flag(None, "Updates that warm up, under any schedule; else the ratio.", at_least=0)


@dataclass(frozen=True)
class EvalConfig:
    """The flags that choose the benchmarks and how they are sampled."""

    eval_data: str | None = flag(None, "Sources as for --prompt_data; each split or file is a benchmark.")
    test_split: str = flag("all", "Benchmarks to run, separated by commas.")
    eval_steps: int = flag(20, "Evaluate every N steps, and first and last; -1 is off.", at_least=-1)
    eval_n: int = flag(1, "Responses per problem: the k of avg@k and pass@k.", at_least=1)
    eval_temperature: float = flag(0.0, "0 is greedy.", at_least=0)
    eval_top_p: float = flag(1.0, "As --top_p.", above=0, at_most=1)
    eval_top_k: int = flag(-1, "As --top_k.", at_least=-1)
    eval_generate_max_length: int | None = flag(
        None, "Most tokens in a response; if unset, as in training, or up to 8,192 under --eval_only.", at_least=1
    )
    eval_input_key: str | None = flag(None, "Question column; detected if unset or absent.")
    eval_output_key: str | None = flag(None, "Answer column; detected if unset or absent.")
    max_eval: int | None = flag(
        None, "Use the first N rows of each benchmark, and N of the held-out problems.", at_least=1
    )
    debug: bool = flag(False, "Skip the evaluation before the first step.")


@dataclass(frozen=True)
class OutputConfig:
    """The flags that decide what is saved and logged, and where."""

    save_path: str = flag("runs", "Folder under which run folders are made.")
    run_dir: str | None = flag(None, "The exact run folder; the same command resumes in it.")
    save_steps: int = flag(-1, "Save the model every N steps; the last step is always saved.", at_least=-1)
    save_from: int = flag(0, "First step at which --save_steps applies.", at_least=0)
    save_ckpt: bool = flag(False, "Write a checkpoint whenever the model is saved.")
    max_save_num: int = flag(5, "Most checkpoints to keep; if given, most saved models too.", at_least=1)
    max_save_mem: float | None = flag(None, "Most GB of checkpoints, and of models; the newest stays.", above=0)
    resume_dir: str | None = flag(None, "Another run's folder, or its checkpoints folder, to continue from.")
    resume_tag: str | None = flag(None, "Checkpoint to continue from, such as step_00016; else the newest.")
    logging_steps: int = flag(1, "Print and send metrics every N steps; metrics.jsonl has all.", at_least=1)
    use_wb: bool = flag(False, "Log to Weights & Biases; offline without a key or network.")
    wb_org: str | None = flag(None, "wandb entity.")
    wb_project: str = flag("grpo-train", "wandb project.")
    wb_group: str | None = flag(None, "wandb group.")
    wb_run_name: str | None = flag(None, "Name of the run, in wandb and in the default run folder.")
    checkpoint_minutes: float = flag(
        30.0, "Keep one checkpoint at most this old, and the last step's; 0 is off.", at_least=0
    )
    keep_rollouts: int | None = flag(None, "Keep the dumps of the last N steps only; all if unset.", at_least=0)
    save_best: str | None = flag(
        None, "Keep the model with the highest such metric, as eval/average/accuracy; validation under --val_size."
    )
    use_tb: bool = flag(False, "Write TensorBoard events to the run folder.")
