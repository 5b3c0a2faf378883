//! libibverbs's private interface to hardware providers, so that a program that links a real one,
//! such as libhns, still starts. No provider is ever handed a device, so none calls these.
//!
//! The private version changes with each release of rdma-core. An unversioned symbol satisfies
//! them all.

use crate::boundary::{unsupported_pointer, unsupported_status};

export!(unversioned => unsupported_pointer:
    _verbs_init_and_alloc_context ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init
    ibv_wr_opcode_str verbs_open_device);
export!(unversioned => unsupported_status:
    __ioctl_final_num_attrs __verbs_log execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm
    ibv_cmd_alloc_dmah ibv_cmd_alloc_mw ibv_cmd_alloc_pd ibv_cmd_attach_mcast ibv_cmd_close_xrcd
    ibv_cmd_create_ah ibv_cmd_create_comp_cntr ibv_cmd_create_counters ibv_cmd_create_cq
    ibv_cmd_create_cq_ex ibv_cmd_create_cq_ex2 ibv_cmd_create_flow ibv_cmd_create_flow_action_esp
    ibv_cmd_create_qp ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2 ibv_cmd_create_rwq_ind_table
    ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw ibv_cmd_dealloc_pd
    ibv_cmd_dereg_mr ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters
    ibv_cmd_destroy_cq ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp
    ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast
    ibv_cmd_export_dmabuf_fd ibv_cmd_free_dm ibv_cmd_free_dmah ibv_cmd_get_context
    ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq ibv_cmd_modify_flow_action_esp
    ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq ibv_cmd_open_qp
    ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send ibv_cmd_post_srq_recv
    ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context
    ibv_cmd_query_device_any ibv_cmd_query_mr ibv_cmd_query_port ibv_cmd_query_port_speed
    ibv_cmd_query_qp ibv_cmd_query_srq ibv_cmd_read_comp_cntr ibv_cmd_read_counters
    ibv_cmd_read_err_comp_cntr ibv_cmd_reg_dm_mr ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr
    ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq ibv_cmd_rereg_mr ibv_cmd_resize_cq ibv_cmd_set_comp_cntr
    ibv_cmd_set_err_comp_cntr ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free ibv_read_ibdev_sysfs_file
    verbs_init_cq verbs_set_ops verbs_uninit_context);

// Each provider registers itself as it loads, under a name that ends in the private version.
#[cfg(not(test))]
std::arch::global_asm!(
    ".pushsection .text.exports, \"ax\", %progbits",
    ".p2align 2",
    ".irp tens, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12",
    ".irp ones, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9",
    r".globl verbs_register_driver_\tens\ones",
    r".type verbs_register_driver_\tens\ones, %function",
    r"verbs_register_driver_\tens\ones:",
    ".endr",
    ".endr",
    "ret",
    ".popsection",
);

#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: bool = false;
