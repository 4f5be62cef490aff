import pytest
from seeing import write_picture_problems, write_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing("gemma3")` is the folder of a tiny model of that family."""
    root = tmp_path_factory.mktemp("seeing")

    def folder(family="idefics3", seed=0):
        path = root / f"{family}-{seed}"
        return str(path) if path.exists() else write_seeing(path, family, seed)

    return folder


@pytest.fixture
def flags(flags, seeing, tmp_path):
    data = write_picture_problems(tmp_path)
    return flags | {"pretrain": seeing(), "prompt_data": data, "prompt_template": "chat", "max_image_tokens": 24}
