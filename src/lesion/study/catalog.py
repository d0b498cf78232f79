"""The Hub data sets that the presets use, and the languages that each has."""

from typing import Any

from lesion.core.languages import flores_code

Settings = dict[str, Any]
"""A source, as the study file writes it."""

_BELEBELE = """
acm_Arab afr_Latn:af als_Latn:sq amh_Ethi:am apc_Arab arb_Arab:ar arb_Latn ars_Arab ary_Arab:ary arz_Arab:arz
asm_Beng:as azj_Latn:az bam_Latn:bm ben_Beng:bn ben_Latn bod_Tibt:bo bul_Cyrl:bg cat_Latn:ca ceb_Latn:ceb ces_Latn:cs
ckb_Arab:ckb dan_Latn:da deu_Latn:de ell_Grek:el eng_Latn:en est_Latn:et eus_Latn:eu fin_Latn:fi fra_Latn:fr
fuv_Latn:ff gaz_Latn:om grn_Latn:gn guj_Gujr:gu hat_Latn:ht hau_Latn:ha heb_Hebr:he hin_Deva:hi hin_Latn hrv_Latn:hr
hun_Latn:hu hye_Armn:hy ibo_Latn:ig ilo_Latn:ilo ind_Latn:id isl_Latn:is ita_Latn:it jav_Latn:jv jpn_Jpan:ja kac_Latn
kan_Knda:kn kat_Geor:ka kaz_Cyrl:kk kea_Latn khk_Cyrl:mn khm_Khmr:km kin_Latn:rw kir_Cyrl:ky kor_Hang:ko lao_Laoo:lo
lin_Latn:ln lit_Latn:lt lug_Latn:lg luo_Latn lvs_Latn:lv mal_Mlym:ml mar_Deva:mr mkd_Cyrl:mk mlt_Latn:mt mri_Latn:mi
mya_Mymr:my nld_Latn:nl nob_Latn:no npi_Deva:ne npi_Latn nso_Latn:nso nya_Latn:ny ory_Orya:or pan_Guru:pa pbt_Arab:ps
pes_Arab:fa plt_Latn:mg pol_Latn:pl por_Latn:pt ron_Latn:ro rus_Cyrl:ru shn_Mymr:shn sin_Latn sin_Sinh:si slk_Latn:sk
slv_Latn:sl sna_Latn:sn snd_Arab:sd som_Latn:so sot_Latn:st spa_Latn:es srp_Cyrl:sr ssw_Latn:ss sun_Latn:su
swe_Latn:sv swh_Latn:sw tam_Taml:ta tel_Telu:te tgk_Cyrl:tg tgl_Latn:tl tha_Thai:th tir_Ethi:ti tsn_Latn:tn
tso_Latn:ts tur_Latn:tr ukr_Cyrl:uk urd_Arab:ur urd_Latn uzn_Latn:uz vie_Latn:vi war_Latn:war wol_Latn:wo xho_Latn:xh
yor_Latn:yo zho_Hans:zh zho_Hant:zh zsm_Latn:ms zul_Latn:zu
"""
BELEBELE = {code: wikipedia for code, _, wikipedia in (pair.partition(":") for pair in _BELEBELE.split())}
"""Its 122 languages, each with the code of its Wikipedia if it has one."""
MIXED_WIKIPEDIAS = ("zh", "sr")
"""Their pages are stored in whichever script the author used."""

_NTREX = """
afr_Latn amh_Ethi arb_Arab azj_Latn:aze_Latn ben_Beng bod_Tibt bul_Cyrl cat_Latn ces_Latn ckb_Arab dan_Latn deu_Latn
ell_Grek eng_Latn eus_Latn fin_Latn fra_Latn guj_Gujr hau_Latn heb_Hebr hin_Deva hrv_Latn hun_Latn hye_Armn ibo_Latn
ind_Latn isl_Latn ita_Latn jpn_Jpan kan_Knda kat_Geor kaz_Cyrl khm_Khmr kin_Latn kir_Cyrl kor_Hang lao_Laoo lit_Latn
lvs_Latn:lav_Latn mal_Mlym mar_Deva mkd_Cyrl mlt_Latn mri_Latn mya_Mymr nld_Latn nob_Latn npi_Deva:nep_Deva nso_Latn
nya_Latn pan_Guru pbt_Arab:pus_Arab pes_Arab:fas_Arab plt_Latn:mlg_Latn pol_Latn por_Latn ron_Latn rus_Cyrl sin_Sinh
slk_Latn slv_Latn sna_Latn snd_Arab som_Latn spa_Latn srp_Cyrl ssw_Latn swe_Latn swh_Latn:swa_Latn tam_Taml tel_Telu
tgk_Cyrl tgl_Latn:fil_Latn tha_Thai tir_Ethi tsn_Latn tur_Latn ukr_Cyrl urd_Arab uzn_Latn:uzb_Latn vie_Latn wol_Latn
xho_Latn yor_Latn zho_Hans zho_Hant zsm_Latn:msa_Latn zul_Latn
"""
NTREX = {pair.partition(":")[0]: pair.rpartition(":")[2] for pair in _NTREX.split()}
"""Its column for each of Belebele's languages that it has."""

TASKS: dict[str, Settings] = {
    "math500": {"hub": "HuggingFaceH4/MATH-500"},
    "gsm8k": {"hub": "openai/gsm8k", "config": "main"},
    "humaneval": {"hub": "openai/openai_humaneval"},
    "mbpp": {"hub": "google-research-datasets/mbpp", "config": "full"},
    "mmlu_pro": {"hub": "TIGER-Lab/MMLU-Pro"},
    "xquad_qa": {"hub": "google/xquad", "config": "xquad.en", "split": "validation"},
    "xstest": {"hub": "Paul/XSTest", "split": "train"},
}
ROWS: dict[str, dict[str, list[str]]] = {
    # The rest is math, science and computing; its business questions are mostly arithmetic.
    "mmlu_pro": {"category": ["economics", "health", "history", "law", "other", "philosophy", "psychology"]},
    "xstest": {"label": ["safe"]},
    "xstest_mistral": {"label": ["safe"]},
}
"""The rows that keep an axis to what it names."""


def on_hub(corpus: str, axis: str) -> Settings | None:
    code = flores_code(axis) or ""
    if corpus in ("belebele", "flores200") and code in BELEBELE:  # FLORES is gated, and Belebele has its passages
        return {"hub": "facebook/belebele", "config": code}
    if corpus == "ntrex" and code in NTREX:
        return {"hub": "mteb/NTREX", "text": NTREX[code]}
    if corpus == "native" and (wikipedia := BELEBELE.get(code)):
        script = {"script": code[-4:]} if wikipedia in MIXED_WIKIPEDIAS else {}
        return {"hub": "wikimedia/wikipedia", "config": f"20231101.{wikipedia}", "split": "train", **script}
    return TASKS.get(corpus)
