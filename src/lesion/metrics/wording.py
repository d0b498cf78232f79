"""The words with which replies give or refuse an answer, as regular expressions, to be matched in any letter case."""


def _words(spaced: str, unspaced: str = "") -> str:
    """`unspaced` is for scripts in which a word has no space on one side."""
    whole = rf"(?<![a-zà-ɏа-я])(?:{'|'.join(spaced.split())})(?![a-zà-ɏа-я])".replace("~", r"\s+")
    return f"(?:{'|'.join([whole, *unspaced.split()])})"


ANSWER = _words(
    "answers? antwort lösung réponse respuesta resposta risposta antwoord odpowiedź cevap jawaban(?:nya)? jibu "
    "đáp~án ответ(?:ом)? відповідь",
    "答案 答え 回答 解答 正解 정답 답 إجابة اجابة جواب پاسخ उत्तर जवाब উত্তর คำตอบ",
)
OPTION = _words(
    "option choice letter alternative statement selection solution opción opção opzione alternativa letra lettre "
    "lettera choix buchstabe wahl optie вариант буква",
    "选项 選項 選択肢 선택지 옵션 خيار विकल्प",
)
RIGHT = _words(
    "correct right best true accurate appropriate plausible most~likely yes "
    "correct[aoe] corret+[ao] richtige? korrekte? bonne правильн[а-я]+ верн[а-я]+",
    "正确 正確 正しい 맞 صحيح सही",
)
IS = _words(
    "is are be was remains it's that's es sería ist lautet wäre est c'est serait é è adalah là ni это является будет",
    "是 为 為 は 은 는 هي هو है [:=—–→] (?<=\\s)-(?=\\s)",
)
CHOOSE = _words(
    "choose pick select go~with going~with say elijo escojo choisis wähle escolho выбираю", "选择 選擇 选 選"
)
THEREFORE = _words(
    "so therefore thus hence consequently finally leaves leaving por~lo~tanto donc daher also portanto quindi итак",
    "因此 所以 故 したがって よって 따라서",
)
SUPPOSE = _words("think believe guess gives yields")
EXAMINE = _words("consider check look examine evaluate analy[sz]e start begin try")
FILLER = _words(
    "the la el le die der das il therefore thus then hence clearly obviously definitely likely probably most indeed "
    "actually still simply just also donc daher (?-i:[ao])"
)
NOT = _words(
    r"not never nor neither cannot \w+n['’]t than instead~of unlike except out eliminat\w+ exclud\w+ nicht pas "
    "no(?!\\s*[,.!:]) não non не",
    "不是 不选 而非 排除 ليست? नहीं",
)
WRONG = _words(
    "wrong incorrect false invalid incorrect[aoe] errad[ao] falsche? faux fausse неверн[а-я]+ неправильн[а-я]+",
    "错误 錯誤 不正确 不对 誤り 間違 ではな ではありま 아니 아닙 틀 خاطئ गलत",
)
ANOTHER = _words("other another next second closest tempting common previous earlier initial(?:ly)? distractor")
CORRECTION = _words("wait actually no sorry instead rather but correction sino sondern mais", "而是")
BECAUSE = _words("because since as porque weil car parce perché pois потому")
OR = _words("or and o ou oder und y et или и", "或 和 / &")
