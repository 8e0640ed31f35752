"""backprop has no form in plain torch."""

from torchweld.repairs.shared.forms import Form

FORM = Form(
    why_none="plain torch.compile ends its graph at backward(); compile the model and the optimizer's step apart"
)
