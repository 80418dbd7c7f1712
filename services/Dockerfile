# The image of every capcritic container. TORCH_BUILD is one of PyTorch's own: cpu, or for a GPU, cu130, cu126 and so on.
FROM python:3.11-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# Otherwise torch compiles some GPU kernels as it runs, and there is no C compiler here.
ENV TORCH_DISABLE_NATIVE_JIT=1
WORKDIR /source

# The dependencies come first, so that a change of code does not download them again.
COPY pyproject.toml constraints.txt ./
ARG TORCH_BUILD=cpu
RUN python -c "import tomllib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [project['optional-dependencies'][name] for name in ('serve', 'train', 'models', 'meteor', 'judge', 'chat')]; \
print(*sum(extras, project['dependencies']), sep='\n')" > requirements.txt \
    && grep -E '^torch(vision)?==' constraints.txt > torch.txt \
    && pip install --no-deps --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" --requirement torch.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt

# A package mirror may give a torchvision for another build of torch, which would break all of transformers. Without
# torchvision, only the models that need it are refused.
RUN python -c "import torchvision" || pip uninstall --yes torchvision

COPY . .
# A new volume takes its owner from the folder that it covers.
RUN pip install --no-deps . \
    && groupadd --gid 10001 capcritic \
    && useradd --uid 10001 --gid 10001 --no-log-init --create-home capcritic \
    && install --directory --owner 10001 --group 10001 /runs /cache /dashboards \
    && install --directory --owner 10001 --group 10001 --mode 750 /secrets

# Scoring once compiles the n-gram kernels. Otherwise each scorer would, and keep numba's 60 MB for as long as it runs.
RUN python -P -c "import capcritic; \
scorer = capcritic.Scorer({1: ['a dog'], 2: ['a cat']}, rewards=['cider', 'bleu_4', 'rouge_l', 'chrf']); \
scorer.score(['a dog'], image_ids=[1])"

USER 10001:10001
WORKDIR /home/capcritic
CMD ["capcritic", "--help"]
