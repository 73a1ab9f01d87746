"""A Hugging Face Trainer script, with texts of varying length and evaluation. In this folder:

autotune run --gpus 2 --seq-len 128 -- python with_trainer.py --deepspeed ds_config.json --output_dir model \
    --per_device_train_batch_size 1 --gradient_accumulation_steps 4
"""

from toy import collate, make_model, make_texts
from transformers import HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
arguments.remove_unused_columns = False
trainer = Trainer(
    model=make_model(),
    args=arguments,
    train_dataset=make_texts(256, 16, 64),
    eval_dataset=make_texts(16, 16, 64),
    data_collator=collate,
)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
