//! The driver against the card's model, with no kernel between them: what takes too many start-ups,
//! or too close a hold on the card, to test on the shipped image.

mod life;
mod machine;
mod properties;
mod queues;
