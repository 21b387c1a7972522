//! says: build a model on the thread that uses it

use flodl::Module;

fn main() -> flodl::Result<()> {
    let model = flodl::nn::Linear::new(4, 4)?;
    std::thread::spawn(move || model.eval());
    Ok(())
}
