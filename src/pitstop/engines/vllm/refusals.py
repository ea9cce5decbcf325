"""Finds the settings of a vLLM server with which a refit would give wrong results."""

from typing import Any

from pitstop.refit.errors import RefitError


def check_settings(config: Any) -> None:
    """Raises RefitError for such a setting. `config` is resolved, so `kv_offloading_size` has become a connector."""
    if config.parallel_config.enable_eplb:
        raise RefitError(
            "enable_eplb takes experts out of the places to which a refit writes them, so start the server without it"
        )
    # Most connectors cannot be reset, and vLLM counts that as a success.
    kv, ec = config.kv_transfer_config, config.ec_transfer_config
    for connector, keys in (
        (kv and kv.kv_connector, "kv_transfer_config and kv_offloading_size"),
        (ec and ec.ec_connector, "ec_transfer_config"),
    ):
        if connector:
            raise RefitError(
                f"{connector} can keep what the old weights computed past a refit, so start the server without {keys}"
            )
