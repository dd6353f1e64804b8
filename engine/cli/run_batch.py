"""`surefoot run-batch`: a file of requests in OpenAI's batch format, and a file of their responses."""

import argparse

from surefoot.engine.cli.flags import add_model_argument, add_option_flags, build_options, merge_options
from surefoot.engine.cli.job_flags import add_file_flags
from surefoot.engine.cli.serve import PER_REQUEST_OPTIONS, refuse_per_request_options, required_model
from surefoot.engine.jobs.input_file import open_input
from surefoot.engine.jobs.openai_batch import BatchJob
from surefoot.engine.jobs.runner import run_job


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, required=False)  # a config file may name it
    add_file_flags(parser, ("--input-file", "--output-file"), "A request on each line, or - for standard input.")
    parser.add_argument(
        "--served-model-name",
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="The model's name in the requests. The default is MODEL.",
    )
    add_option_flags(parser, without=PER_REQUEST_OPTIONS)
    parser.epilog = "Sampling options are the defaults for requests that leave them out."


def run(args: argparse.Namespace) -> None:
    options = merge_options(args, {}, extra_names=["model", "served_model_name"])
    model = required_model(options)
    refuse_per_request_options(options)
    config, defaults = build_options(options)
    with open_input(args.input, args.encoding) as source:
        job = BatchJob(source, model, str(options.get("served_model_name") or model), config, defaults)
        run_job(job, args.output, args.overwrite)
