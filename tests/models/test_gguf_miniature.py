"""Miniatures of GGUF models, as the gguf package reads them."""

import gguf

from doctor.models.gguf_miniature import GgufModel
from tests.support import ggufs
from tests.support.ggufs import LARGE, SMALL


def read_miniature(source, layers):
    GgufModel([source]).write_miniature(path := source.with_name("miniature.gguf"), layers)
    return gguf.GGUFReader(path)


def test_it_keeps_the_vocabulary_and_the_shapes_in_smaller_types(tmp_path):
    reader = read_miniature(ggufs.loadable(tmp_path / "m.gguf", LARGE, template="x" * 5000), (0, 1))
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert reader.fields["llama.block_count"].contents() == 2 and "blk.2.attn_q.weight" not in tensors
    assert len(reader.fields["tokenizer.chat_template"].contents()) == 5000
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == LARGE["vocab"]
    assert list(tensors["blk.1.ffn_up.weight"].shape) == [2048, 4096]
    assert [tensors[f"blk.1.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_norm")] == ["Q2_K", "F32"]


def test_it_holds_every_kind_of_layer_and_those_that_predict_further_tokens(tmp_path):
    def change(made):
        made.add_nextn_predict_layers(1)
        made.add_array("llama.attention.sliding_window_pattern", list(range(8)))

    more = {"blk.2.ssm_a": (32,), "blk.5.ssm_a": (32,), "blk.7.nextn.enorm": (32,)}
    source = ggufs.sparse(tmp_path / "m.gguf", SMALL | {"layers": 8}, change=change, more=more)
    layers = GgufModel([source]).layers_of_every_kind()
    reader = read_miniature(source, layers)
    assert list(layers) == reader.fields["llama.attention.sliding_window_pattern"].contents() == [0, 1, 2, 7]
    assert "blk.3.nextn.enorm.weight" in {tensor.name for tensor in reader.tensors}
