"""Qwen3-Omni's vocoder, code2wav."""

from torch import Tensor

from voxmesh.core.schema import Edge
from voxmesh.core.settings import Settings
from voxmesh.kernels import Kernels
from voxmesh.kernels.streaming import Chunks
from voxmesh.models.qwen3_omni.source import Source
from voxmesh.stages.vocoder.codec_vocoder import CodecVocoder, codes_schema
from voxmesh.weights.tensors import Take, under


class Code2Wav(CodecVocoder):
    def __init__(self, source: Source, take: Take, kernels: Kernels, settings: Settings) -> None:
        config = source.config.code2wav_config
        take = under(take, "code2wav.")
        self.name = source.checkpoint.name
        self.inputs = Edge(codes=codes_schema(config))
        table = take("code_embedding.weight", config.num_quantizers * config.codebook_size, config.hidden_size)
        self._embeddings = table.to(kernels.device, copy=True)
        super().__init__(config, take, kernels, settings, config.hidden_size, trims_start=True)

    def _embed(self, table_rows: Tensor, chunks: Chunks) -> Tensor:
        return self._embeddings[table_rows].to(self._kernels.dtype).mean(2)
