//! The C ABIs of libibverbs, librdmacm and a libfabric provider, in one shared object.
