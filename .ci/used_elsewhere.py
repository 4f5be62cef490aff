"""Names that vulture would call dead, though something outside the package's Python code reads them."""


def names(used):
    by_libraries = (
        used.__annotations__,
        used.__class__,
        used.__compatible_ops__,
        used.__qualname__,
        used.__signature__,
        used._all_group_ranks_share_shm_group_name,
        used._use_compact_grad_partition_buffer,
        used._weight_conversions,
        used.base_model_name_or_path,
        used.default_headers,
        used.default_pg_nccl_timeout,
        used.default_pg_timeout,
        used.do_not_compile,
        used.format_help,
        used.inference_mode,
        used.is_fp16_supported,
        used.on_broken_pipe,
        used.parse_number,
        used.see_memory_usage,
        used.sparse,
        used.task_type,
        used.tempdir,
    )
    by_plugins = (
        used.global_step,
        used.log_extra,
        used.num_train_epochs,
        used.one_box,
        used.passes_tests,
        used.rewards_by_function,
        used.second_opinion,
    )
    by_templates = used.x_ticks, used.y_ticks
    as_strings = (
        used.demo_task,
        used.run_tests,
        used.steps_per_generation,
        used.train_batch_size_per_device,
        used.wb_group,
        used.wb_org,
        used.wb_project,
    )
    return by_libraries, by_plugins, by_templates, as_strings, used._keeps_spool_open
