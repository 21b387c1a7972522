//! The examples with pretrained models, on tiny ones that `scripts/make_tiny_models.py` wrote.

#[path = "../../examples/support/command.rs"]
#[expect(dead_code, reason = "there is no command line")]
mod command;
#[path = "../../examples/support/config.rs"]
mod config;
#[path = "../../examples/support/hub.rs"]
mod hub;
#[path = "../../examples/support/images.rs"]
mod images;

mod assigning;
mod embed;
mod gpt2;
mod resnet;
mod tiny;
