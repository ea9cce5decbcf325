import re


def counted(completion, answer):
    return re.findall(r"\d+", completion)[:1] == [str(answer)]
