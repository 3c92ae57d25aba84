PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[warmup,dev]'
	touch $@

demo: .venv/.installed
	$(BIN)/llmdoctor check --model-id HuggingFaceTB/SmolLM2-135M-Instruct --quantize nf4

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed
	$(BIN)/python -m doctor.report.schema > doctor/data/report.schema.json
