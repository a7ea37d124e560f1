//! The unsupported calls that could otherwise hand one of our objects to a real library.
//!
//! libmlx5, libhns and libionic are not here, as their calls ask first whether the device is theirs.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

unsupported! {
    *mut c_void = null_mut() => [
        ibv_import_device ibv_import_dm ibv_import_mr ibv_import_pd
        ibv_alloc_dmah ibv_create_comp_cntr ibv_reg_dmabuf_mr
        efadv_create_comp_cntr efadv_create_cq efadv_create_driver_qp efadv_create_qp_ex
        manadv_alloc_pd mlx4dv_create_qp
    ]
    c_int = libc::EOPNOTSUPP => [
        _ibv_query_comp_cntr_caps ibv_qp_attach_comp_cntr ibv_query_ece ibv_query_port_speed
        ibv_set_ece
        efadv_query_ah efadv_query_cq efadv_query_device efadv_query_mr efadv_query_qp_wqs
        manadv_init_obj manadv_set_context_attr
        mlx4dv_init_obj mlx4dv_query_device mlx4dv_set_context_attr
    ]
    c_int = -1 => [ibv_get_device_index]
    c_int = -libc::EOPNOTSUPP => [
        ibv_resolve_eth_l2_from_gid efadv_get_max_rq_depth efadv_get_max_sq_depth
    ]
    // No order is promised.
    c_int = 0 => [ibv_query_qp_data_in_order]
    () = () => [ibv_unimport_dm ibv_unimport_mr ibv_unimport_pd]
}
