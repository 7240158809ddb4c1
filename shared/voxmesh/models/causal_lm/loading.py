"""Choosing the path for a chat checkpoint, and loading it."""

import logging
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from voxmesh.chat.template import ChatTemplate
from voxmesh.core.settings import Settings, Stage
from voxmesh.engine.chat_model import ChatModel, with_decoder_at
from voxmesh.engine.language_model import LanguageModel
from voxmesh.engine.memory import StageSize, step_activations
from voxmesh.engine.mtp import MtpDrafter, declares_mtp_head, mtp_reserve, no_mtp_head
from voxmesh.engine.slow_path import TransformersModel
from voxmesh.errors import StartupError
from voxmesh.kernels import Kernels
from voxmesh.layers import sizes
from voxmesh.layers.decoder import MODEL_TYPES, NO_RESERVE
from voxmesh.layers.ranks import Ranks
from voxmesh.layers.rotary import UnsupportedArchitecture
from voxmesh.scheduling.memory import DEFAULT_CACHE_BUDGET, CacheBudget
from voxmesh.stages.declaration import LoadContext
from voxmesh.stages.thinker.worker import ThinkerWorker
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights, under

log = logging.getLogger(__name__)
MULTIMODAL_TYPES = ("qwen3_5", "qwen3_5_moe")  # Their decoders run without their vision towers.
NESTED_DECODER = "model.language_model."


def load(context: LoadContext) -> ThinkerWorker:
    settings = context.settings
    with_mtp = settings.speculate == "mtp"
    try:
        model: LanguageModel = load_chat_model(
            context.source,
            context.kernels,
            settings.kv_cache_tokens,
            with_mtp,
            context.ranks,
            settings.chat_template,
            context.cache_budget,
        )
    except UnsupportedArchitecture as error:
        model = _load_in_transformers(context, reason=str(error))
    return ThinkerWorker(model, settings)


def _decoder_config(checkpoint: Checkpoint) -> Any:
    is_multimodal = checkpoint.model_type in MULTIMODAL_TYPES
    if not (is_multimodal or checkpoint.model_type in MODEL_TYPES):
        raise UnsupportedArchitecture(f"our decoder lacks the architecture {checkpoint.model_type!r}")
    whole = AutoConfig.from_pretrained(checkpoint.folder)
    config = whole.text_config if is_multimodal else whole
    config.tie_word_embeddings = whole.tie_word_embeddings
    return config


def stage_size(stage: Stage, checkpoint: Checkpoint, settings: Settings) -> StageSize | None:
    """Return None for a model on the slow path, whose size is unknown."""
    try:
        config = _decoder_config(checkpoint)
    except UnsupportedArchitecture:
        return None
    ranks = settings.tensor_parallel
    head = mtp_reserve(config) if settings.speculate == "mtp" and declares_mtp_head(config) else NO_RESERVE
    states = sizes.state_floats_per_token(config) * (1 if settings.dtype == "float32" else 2)
    return StageSize(
        unquantized=config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2),
        matrices=sizes.attention_weights(config) // ranks + head.fixed,
        experts=sizes.feed_forward_weights(config) // ranks,
        buffers=step_activations(config, stage, settings),
        per_token=sizes.key_values_per_token(config, ranks) + states + head.per_token,
    )


def load_chat_model(
    name: str,
    kernels: Kernels,
    cache_tokens: int | None,
    with_mtp: bool = False,
    ranks: Ranks | None = None,
    template_file: str = "",
    cache_budget: CacheBudget = DEFAULT_CACHE_BUDGET,
) -> ChatModel:
    checkpoint = Checkpoint(name)
    config = _decoder_config(checkpoint)
    template = _template(checkpoint, template_file)
    with Weights(checkpoint, device=kernels.device) as weights:
        weights.skip("*.rotary_emb.inv_freq", "model.visual.*")
        if config.tie_word_embeddings:
            weights.skip("lm_head.weight")
        if with_mtp and not (declares_mtp_head(config) and "mtp.fc.weight" in weights):
            raise no_mtp_head(name)
        take = weights.take
        if f"{NESTED_DECODER}embed_tokens.weight" in weights:
            take = with_decoder_at(take, NESTED_DECODER)
        reserve = mtp_reserve(config) if with_mtp else NO_RESERVE
        model = ChatModel(checkpoint, template, config, take, kernels, cache_tokens, ranks, reserve, cache_budget)
        if with_mtp:
            model.mtp = MtpDrafter(model, under(weights.take, "mtp."), config)
        else:
            weights.skip("mtp.*")
        return model


def _load_in_transformers(context: LoadContext, reason: str) -> TransformersModel:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    settings = context.settings
    checkpoint = Checkpoint(context.source)
    model_type = checkpoint.model_type
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartupError(
            f"{checkpoint.name} is of type {model_type!r}, which is no causal language model that transformers knows"
        )
    for option, is_set in (
        ("--quantize", settings.quantize),
        ("--tensor-parallel", settings.tensor_parallel > 1),
        ("--speculate mtp", settings.speculate == "mtp"),
    ):
        if is_set:
            raise StartupError(f"{option} does not work for {checkpoint.name}: {reason}")
    log.warning("%s takes the slow path, through transformers' own forward: %s", checkpoint.name, reason)
    template = _template(checkpoint, settings.chat_template)
    model = TransformersModel(checkpoint, template, context.kernels, settings.kv_cache_tokens)
    Weights(checkpoint).check_all_finite()
    return model


def _template(checkpoint: Checkpoint, file: str) -> ChatTemplate:
    return ChatTemplate(checkpoint, file, enable_thinking=False)  # A listener would have to wait for the reasoning.
