//! Stand-ins for libmlx5 and libefa, which perftest, UCX and libfabric link. No emulated device
//! is theirs, so each call fails; `mlx5dv_is_supported` reads NULL as false.

use crate::boundary::{
    unsupported_minus_one as minus_one, unsupported_pointer as no_object,
    unsupported_status as status,
};

export!("MLX5_1.0" => status: mlx5dv_query_device);
export!("MLX5_1.1" => no_object: mlx5dv_create_cq);
export!("MLX5_1.2" => status: mlx5dv_init_obj mlx5dv_set_context_attr);
export!("MLX5_1.3" => no_object: mlx5dv_create_qp mlx5dv_create_wq);
export!("MLX5_1.4" => status: mlx5dv_get_clock_info);
export!("MLX5_1.5" => no_object: mlx5dv_create_flow_action_esp);
export!("MLX5_1.6" => no_object: mlx5dv_create_flow mlx5dv_create_flow_matcher);
export!("MLX5_1.6" => status: mlx5dv_destroy_flow_matcher);
export!("MLX5_1.7" => no_object:
    mlx5dv_create_flow_action_modify_header mlx5dv_create_flow_action_packet_reformat
    mlx5dv_devx_alloc_uar mlx5dv_devx_obj_create mlx5dv_devx_umem_reg mlx5dv_open_device);
export!("MLX5_1.7" => status:
    mlx5dv_devx_free_uar mlx5dv_devx_general_cmd mlx5dv_devx_obj_destroy mlx5dv_devx_obj_modify
    mlx5dv_devx_obj_query mlx5dv_devx_query_eqn mlx5dv_devx_umem_dereg);
export!("MLX5_1.8" => no_object: mlx5dv_is_supported);
export!("MLX5_1.8" => status:
    mlx5dv_devx_cq_modify mlx5dv_devx_cq_query mlx5dv_devx_ind_tbl_modify mlx5dv_devx_ind_tbl_query
    mlx5dv_devx_qp_modify mlx5dv_devx_qp_query mlx5dv_devx_srq_modify mlx5dv_devx_srq_query
    mlx5dv_devx_wq_modify mlx5dv_devx_wq_query);
export!("MLX5_1.9" => no_object: mlx5dv_devx_create_cmd_comp);
export!("MLX5_1.9" => status:
    mlx5dv_devx_destroy_cmd_comp mlx5dv_devx_get_async_cmd_comp mlx5dv_devx_obj_query_async);
export!("MLX5_1.10" => no_object:
    mlx5dv_alloc_dm mlx5dv_create_mkey mlx5dv_dr_action_create_dest_ibv_qp
    mlx5dv_dr_action_create_dest_table mlx5dv_dr_action_create_dest_vport
    mlx5dv_dr_action_create_drop mlx5dv_dr_action_create_flow_counter
    mlx5dv_dr_action_create_modify_header mlx5dv_dr_action_create_packet_reformat
    mlx5dv_dr_action_create_tag mlx5dv_dr_domain_create mlx5dv_dr_matcher_create
    mlx5dv_dr_rule_create mlx5dv_dr_table_create mlx5dv_qp_ex_from_ibv_qp_ex);
export!("MLX5_1.10" => status:
    mlx5dv_destroy_mkey mlx5dv_dr_action_destroy mlx5dv_dr_domain_destroy mlx5dv_dr_domain_sync
    mlx5dv_dr_matcher_destroy mlx5dv_dr_rule_destroy mlx5dv_dr_table_destroy);
export!("MLX5_1.11" => minus_one: mlx5dv_devx_get_event);
export!("MLX5_1.11" => no_object: mlx5dv_devx_create_event_channel);
export!("MLX5_1.11" => status:
    mlx5dv_devx_destroy_event_channel mlx5dv_devx_subscribe_devx_event
    mlx5dv_devx_subscribe_devx_event_fd);
export!("MLX5_1.12" => no_object: mlx5dv_alloc_var mlx5dv_dr_action_create_flow_meter);
export!("MLX5_1.12" => status:
    mlx5dv_dr_action_modify_flow_meter mlx5dv_dump_dr_domain mlx5dv_dump_dr_matcher
    mlx5dv_dump_dr_rule mlx5dv_dump_dr_table mlx5dv_free_var);
export!("MLX5_1.13" => no_object: mlx5dv_pp_alloc);
export!("MLX5_1.13" => status: mlx5dv_pp_free);
export!("MLX5_1.14" => no_object: mlx5dv_dr_action_create_default_miss);
export!("MLX5_1.14" => status:
    mlx5dv_dr_domain_set_reclaim_device_memory mlx5dv_modify_qp_lag_port mlx5dv_query_qp_lag_port);
export!("MLX5_1.15" => no_object: mlx5dv_dr_action_create_dest_devx_tir);
export!("MLX5_1.16" => no_object:
    mlx5dv_dr_action_create_dest_array mlx5dv_dr_action_create_flow_sampler);
export!("MLX5_1.17" => no_object:
    mlx5dv_dr_action_create_aso mlx5dv_dr_action_create_pop_vlan mlx5dv_dr_action_create_push_vlan
    mlx5dv_sched_leaf_create mlx5dv_sched_node_create);
export!("MLX5_1.17" => status:
    mlx5dv_dr_action_modify_aso mlx5dv_modify_qp_sched_elem mlx5dv_modify_qp_udp_sport
    mlx5dv_sched_leaf_destroy mlx5dv_sched_leaf_modify mlx5dv_sched_node_destroy
    mlx5dv_sched_node_modify);
export!("MLX5_1.18" => status: mlx5dv_reserved_qpn_alloc mlx5dv_reserved_qpn_dealloc);
export!("MLX5_1.19" => no_object: mlx5dv_devx_umem_reg_ex mlx5dv_dm_map_op_addr);
export!("MLX5_1.19" => status: _mlx5dv_query_port);
export!("MLX5_1.20" => status:
    _mlx5dv_mkey_check mlx5dv_dr_domain_allow_duplicate_rules mlx5dv_map_ah_to_qp
    mlx5dv_qp_cancel_posted_send_wrs);
export!("MLX5_1.21" => minus_one: mlx5dv_vfio_get_events_fd);
export!("MLX5_1.21" => no_object:
    mlx5dv_dek_create mlx5dv_dr_action_create_dest_ib_port mlx5dv_get_vfio_device_list);
export!("MLX5_1.21" => status:
    mlx5dv_crypto_login mlx5dv_crypto_login_query_state mlx5dv_crypto_logout
    mlx5dv_dci_stream_id_reset mlx5dv_dek_destroy mlx5dv_dek_query mlx5dv_dr_matcher_set_layout
    mlx5dv_vfio_process_events);
export!("MLX5_1.22" => status: mlx5dv_dr_aso_other_domain_link mlx5dv_dr_aso_other_domain_unlink);
export!("MLX5_1.23" => no_object: mlx5dv_devx_alloc_msi_vector mlx5dv_devx_create_eq);
export!("MLX5_1.23" => status: mlx5dv_devx_destroy_eq mlx5dv_devx_free_msi_vector);
export!("MLX5_1.24" => no_object:
    mlx5dv_create_steering_anchor mlx5dv_crypto_login_create
    mlx5dv_dr_action_create_dest_root_table);
export!("MLX5_1.24" => status:
    mlx5dv_crypto_login_destroy mlx5dv_crypto_login_query mlx5dv_destroy_steering_anchor);
export!("MLX5_1.25" => no_object: mlx5dv_reg_dmabuf_mr);
export!("MLX5_1.25" => status: mlx5dv_get_data_direct_sysfs_path);
export!("MLX5_1.25.1" => no_object: __mlx5dv_create_flow);
export!("MLX5_1.26" => minus_one: mlx5dv_devx_uar_export_dmabuf_fd);
export!("MLX5_1.27" => no_object: mlx5dv_devx_obj_import mlx5dv_devx_umem_import mlx5dv_var_import);
export!("MLX5_1.27" => status:
    _mlx5dv_get_export_sizes mlx5dv_devx_obj_export mlx5dv_devx_obj_unimport mlx5dv_devx_umem_export
    mlx5dv_devx_umem_unimport mlx5dv_var_export mlx5dv_var_unimport);
export!("EFA_1.0" => no_object: efadv_create_driver_qp);
export!("EFA_1.1" => no_object: efadv_create_qp_ex);
export!("EFA_1.1" => status: efadv_query_ah efadv_query_device);
export!("EFA_1.2" => no_object: efadv_cq_from_ibv_cq_ex efadv_create_cq);
export!("EFA_1.3" => status: efadv_query_mr);
export!("EFA_1.4" => status: efadv_query_cq efadv_query_qp_wqs);
export!("EFA_1.5" => status: efadv_get_max_rq_depth efadv_get_max_sq_depth);
export!("EFA_1.6" => no_object: efadv_qp_from_ibv_qp_ex);
export!("EFA_1.7" => no_object: efadv_create_comp_cntr);
