"""`generate.py FOLDER` starts the engine that FOLDER/job.json describes, and runs its rounds."""

import json
import sys
from pathlib import Path


def start_vllm(model, options):
    from vllm import LLM, SamplingParams

    from perf.engine_step import skip_slow_start
    from xsplit.integrations.vllm import backend_name

    skip_slow_start()
    llm = LLM(model, attention_backend=backend_name(), skip_tokenizer_init=True, **options)

    def generate(prompts, new_tokens, logprobs):
        sampling = SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False,
            logprobs=0 if logprobs else None,
        )  # fmt: skip
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        for result in llm.generate(inputs, sampling, use_tqdm=False):
            output = result.outputs[0]
            steps = zip(output.token_ids, output.logprobs or (), strict=logprobs)
            yield output.token_ids, result.num_cached_tokens, [p[t].logprob for t, p in steps]

    return generate, lambda: None


def start_sglang(model, options):
    import sglang

    engine = sglang.Engine(
        model_path=model, attention_backend="xsplit", host="127.0.0.1", log_level="info",
        skip_tokenizer_init=True, sampling_backend="pytorch", grammar_backend="none", **options,
    )  # fmt: skip

    def generate(prompts, new_tokens, logprobs):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        for result in engine.generate(None, sampling, input_ids=prompts, return_logprob=logprobs):
            about = result["meta_info"]
            chosen = [step[0] for step in about.get("output_token_logprobs", ())]
            yield result["output_ids"], about["cached_tokens"], chosen

    return generate, engine.shutdown


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    start = {"vllm": start_vllm, "sglang": start_sglang}[job["engine"]]
    generate, shut_down = start(job["model"], job["options"])
    calls, results = folder / "calls.jsonl", []
    for each in job["rounds"]:
        calls.write_text("")
        if each["fault"]:
            (folder / "fault").touch()
        outputs = generate(each["prompts"], each["new_tokens"], each["logprobs"])
        tokens, cached, logprobs = zip(*outputs, strict=True)
        (folder / "fault").unlink(missing_ok=True)
        seen = [json.loads(line) for line in calls.read_text().splitlines()]
        results.append({"tokens": tokens, "cached": cached, "logprobs": logprobs, "calls": seen})
    (folder / "results.json").write_text(json.dumps(results))
    shut_down()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
