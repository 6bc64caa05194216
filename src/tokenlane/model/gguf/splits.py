"""How each `tokenizer.ggml.pre` splits a text, which a GGUF file names but does not hold.

Each pattern splits the pieces that the one before it left. The patterns reproduce how llama.cpp
behaves, and so differ from those in its source: its regex engine tells upper from lower case only
in ASCII, and reads every Unicode space as an ASCII one.
"""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...]
    # A piece that is itself a token is taken whole, whatever the merges would make of it.
    ignore_merges: bool = False
    adds_bos: bool = False


def _any(*branches: str) -> str:
    return "|".join(branches)


_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_CONTRACTION = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_ACCENTED_WORD = _LEAD + r"[\p{L}\p{M}]+"
_JOINED_WORD = _LEAD + "[\\p{L}\\p{M}\u200c\u200d]+"
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_CASED_CONTRACTED = tuple(f"{word}{_CONTRACTION}?" for word in _CASED)
_CONTRACTED = f"{_ACCENTED_WORD}{_CONTRACTION}?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|" + _BLANKS
_LINES = r"[^\n]+|\n+"

# These group digits in threes from the right. A single pattern for that takes quadratic time.
_THOUSANDS = (r"\A\p{N}{1,2}(?=(?:\p{N}{3})+\z)", r"\p{N}{3}")
# These do the same, but cut only before each full group of ASCII digits.
_BEFORE_THOUSANDS = (
    "(?:[0-9]{3})+(?![0-9])(?:[^0-9]|[0-9]{1,2}(?=(?:[0-9]{3})*(?![0-9])))*",
    "[0-9]{3}(?=[0-9]{3})",
)
# These do the same, but cut only after each group.
_AFTER_THOUSANDS = (
    r"\P{N}+\p{N}*|\p{N}+",
    r"\A\P{N}*\p{N}{1,3}(?=(?:\p{N}{3})*\z)",
    r"\P{N}+\p{N}*|\p{N}{3}",
)

_HAN_AND_KANA = "[一-龥぀-ゟ゠-ヿ]+"
_RAON_WORD = r"(?:[\p{L}&&[^一-龥぀-ゟ゠-ヿ]]\p{M}*)+"
_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
_HAN += "\U0002f800-\U0002fa1f"
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_AFMOE_SCRIPTS = (
    "\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
    "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af"
    "\u1100-\u11ff"
)
_DEEPSEEK_WORDS = _any(
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
)

# A word with the sign for the space before it.
SPACED_WORD = "▁[^▁]*"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|" + _BLANKS
_LLAMA3 = _any(_CONTRACTION, _WORD, _THREE_DIGITS, _SIGNS, _SPACES)
_QWEN2 = _any(_CONTRACTION, _WORD, _DIGIT, _SIGNS, _SPACES)
_GPT4O = _any(*_CASED_CONTRACTED, _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_DEEPSEEK3 = _any(_DEEPSEEK_WORDS, _SYMBOLS, _SPACES)
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_JAIS_SPACES = [rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")]

_LLAMA3_KIN = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2"
# Each key lists the names that share those patterns.
_PATTERNS = {
    "default": (r"[\p{P}$+<=>^~|]+", GPT2, _DIGITS, "[0-9]{3}"),
    "falcon": (r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": (GPT2,),
    "roberta-bpe modern-bert jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": (
        GPT2,
    ),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": (_DIGIT, GPT2),
    f"{_LLAMA3_KIN} dbrx smaug-bpe chatglm-bpe glm4 glm5": (_LLAMA3,),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan": (_QWEN2,),
    "solar-open grok-2 bailingmoe bailingmoe2 llada-moe": (_QWEN2,),
    "qwen35": (
        _any(_CONTRACTION, _ACCENTED_WORD, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2 inkling2 granite-embed-multi-97m": (_GPT4O,),
    "tekken pixtral nemotron-3.5-embed": (_any(*_CASED, _DIGIT, _SIGNS_AND_SLASHES, _SPACES),),
    "tekken-num3": (_any(*_CASED, _DIGITS, _SIGNS_AND_SLASHES, _SPACES), *_THOUSANDS),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": (_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT),
    "deepseek-llm": (
        r"[\r\n]",
        rf"\s?[{_DEEPSEEK_LETTERS}]+",
        r"\s?[!-/:-~！-／：-～‘-‟、。]+",
        r"\s+\z",
        _DEEPSEEK_SCRIPTS,
        _DIGITS,
    ),
    "kimi-k2": (
        _any(
            f"[{_HAN}]+",
            rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?",
            *(_THREE_DIGITS, _SIGNS, _SPACES),
        ),
    ),
    "bloom poro-chat gpt3-finnish": (_BLOOM,),
    "viking": (_BLOOM, _DIGIT),
    "seed-coder": (_any(_CONTRACTION, _WORD, _DIGIT, r" ?[^\s\p{L}\p{N}]+", _SPACES),),
    "ufakzeka": (_any(_WORD, _DIGIT, _SIGNS, _SPACES),),
    "laguna": (_LINES, _QWEN2),
    "minicpm5": (_THREE_DIGITS, _any(_CONTRACTION, _WORD, _DIGITS, _SIGNS, _SPACES)),
    "jais-2": (
        _any(_CONTRACTION, _WORD, _THREE_DIGITS, _SIGNS, r"\s*[\r\n]+", *_JAIS_SPACES, r"\s"),
    ),
    "k2-horizon": (_any(_CONTRACTION, "'ſ", _JOINED_WORD, _THREE_DIGITS, _SIGNS, _SPACES),),
    "exaone-moe": (
        _any(
            _CONTRACTION,
            _LEAD + r"\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*",
            *(_DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?", _SPACES),
        ),
    ),
    "raon": (
        _any(
            f" ?{_HAN_AND_KANA}",
            f" ?{_RAON_WORD}(?: {_RAON_WORD})*",
            *(_DIGITS, _SIGNS_AND_SLASHES, _SPACES),
        ),
        *_THOUSANDS,
    ),
    "flint": (_THREE_DIGITS, _HAN_AND_KANA, _any(_CONTRACTED, _SYMBOLS, _SPACES)),
    "spark2_5": (
        *(_THREE_DIGITS, _HAN_AND_KANA),
        _any(_DEEPSEEK_WORDS, r" ?[\p{P}\p{S}]+", r"[\r\n]", _BLANKS),
        _DIGIT,
    ),
    "youtu": (
        _any("[가-힣ㄱ-ㆎ]+", "[！…“”‘’—：；，、-〿︰-﹏]+", "[ㄅ-ㄯ]+", _HAN_AND_KANA),
        _any(_CONTRACTED, _DIGIT, _SIGNS_AND_SLASHES, _SPACES),
    ),
    "tiny_aya cohere2moe": (
        *_AFTER_THOUSANDS,
        _any(_CONTRACTED, _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES),
    ),
    "afmoe": (*_AFTER_THOUSANDS, f"[{_AFMOE_SCRIPTS}]+", _DEEPSEEK3),
    "superbpe": (_DIGITS, *_BEFORE_THOUSANDS),
    "zonos3": (_any(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),),
    "chameleon": (
        *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT),
        *(r"[\p{P}!-/:-@\[-`{-~]", GPT2),
    ),
    "gemma4 granite-embed-multi-311m sarvam-moe domyn-small": (_LINES,),
    "mmbert": (_LINES, SPACED_WORD),
    "soprano": (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
    "whitespace": (r"\S+",),
}

_TEKKEN_KIN = "tekken pixtral tekken-num3 nemotron-3.5-embed"
_IGNORE_MERGES = f"{_LLAMA3_KIN} {_TEKKEN_KIN} glm4 glm5 youtu minicpm5 inkling2"
_IGNORE_MERGES += " granite-embed-multi-97m"
_ADD_BOS = f"{_LLAMA3_KIN} {_TEKKEN_KIN} chameleon"

SPLITS = {
    name: Split(
        patterns,
        ignore_merges=name in _IGNORE_MERGES.split(),
        adds_bos=name in _ADD_BOS.split(),
    )
    for names, patterns in _PATTERNS.items()
    for name in names.split()
}
