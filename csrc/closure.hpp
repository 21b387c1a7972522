#pragma once

namespace flodl {

// Makes libtorch use an autograd engine that knows of `flodl_set_packer`.
void install_engine();

}  // namespace flodl
