"""An Accelerate script with its own data loader and optimizer. In this folder:

autotune run -- accelerate launch --config_file accelerate.yaml with_accelerate.py
"""

import torch
from accelerate import Accelerator, PartialState
from toy import collate, make_model, make_texts

PartialState(cpu=not torch.cuda.is_available())
accelerator = Accelerator(project_dir="model", log_with="all")
accelerator.init_trackers("example")
model = make_model()
loader = torch.utils.data.DataLoader(make_texts(256, 64, 64), batch_size=2, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3), loader)
for step, batch in enumerate(loader):
    with accelerator.accumulate(model):
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.log({"loss": loss.item()}, step=step)
    if step % 16 == 0:
        accelerator.save_state("model")
accelerator.end_training()
