//! Recurrent layers: `cell` takes one step, `layer` whole sequences, and `stack` is what the three
//! kinds of layer share.

mod cell;
mod layer;
mod stack;

pub use cell::{CellBuilder, GruCell, LstmCell, RnnCell};
pub use layer::{Gru, Lstm, RecurrentBuilder, Rnn};

/// The numbers are cuDNN's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Relu = 0,
    Tanh = 1,
    Lstm = 2,
    Gru = 3,
}

impl Kind {
    fn gates(self) -> usize {
        match self {
            Self::Relu | Self::Tanh => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    fn plain(relu: bool) -> Self {
        if relu { Self::Relu } else { Self::Tanh }
    }
}
