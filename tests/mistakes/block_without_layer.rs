//! says: `Block` is not a layer
//! says: needs `impl Layer for Block`

use flodl::nn::{Linear, Sequential};

#[derive(flodl::Module)]
struct Block(Linear);

fn main() -> flodl::Result<()> {
    Sequential::new().with(Block(Linear::new(4, 4)?));
    Ok(())
}
