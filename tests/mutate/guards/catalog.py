from tests.mutate.guard import Guard

DISK, REDIS = "connectors/stores/disk/", "connectors/stores/redis/"
FOLDER = "tests/connectors/stores/disk/test_labels.py::"
SHARING = "tests/connectors/stores/disk/test_sharing.py::"
SERVER = "tests/connectors/stores/redis/test_labels.py::"
COMMAND = "tests/cli/test_catalog.py::"
TTL = FOLDER + "test_an_object_expires_by_its_writer_s_ttl_and_an_idle_store_deletes_it"
SPARES = "test_deleting_everything_spares_what_is_not_ours"
REPAIRS = "test_a_use_repairs_a_damaged_label"
LANDS = SERVER + "test_a_put_that_lands_during_an_erasure_goes_only_if_it_matches"

# fmt: off
GUARDS = [
    Guard("catalog-label-first", DISK + "writer.py", "            self._labels.write(name, label, sharing)\n"
          "            partial.replace(self._path / name)\n", "            partial.replace(self._path / name)\n"
          "            self._labels.write(name, label, sharing)\n",
          FOLDER + "test_a_writer_that_dies_at_its_label_leaves_nothing_that_an_erasure_misses"),
    Guard("catalog-ledger", DISK + "writer.py", "total -= size", "pass",
          FOLDER + "test_erasing_beside_a_writer_keeps_the_ledger_right"),
    Guard("catalog-foreign-file", DISK + "names.py", "{64}", "+", FOLDER + SPARES),
    Guard("catalog-foreign-link", DISK + "labels.py", " and not path.is_symlink()", "", FOLDER + SPARES),
    Guard("catalog-ttl-miss", DISK + "reader.py", "if may_expire and", "if False and", TTL),
    Guard("catalog-ttl-sweep", DISK + "store.py", "(may_expire or ", "(", TTL),
    Guard("catalog-private", DISK + "sharing.py", "(stat.S_IWGRP | stat.S_ISGID)", "stat.S_IRWXG",
          SHARING + "test_files_are_private_unless_the_folder_was_opened_on_purpose"),
    Guard("catalog-foreign-key", REDIS + "names.py", "_OURS.fullmatch", "_OURS.match", SERVER + SPARES),
    Guard("catalog-evicted-label", REDIS + "catalog.py", "has_evicted or is_partial", "is_partial",
          SERVER + "test_an_erasure_misses_nothing_on_a_server_that_has_evicted_labels"),
    Guard("catalog-label-again", REDIS + "store.py", ", after=[label]", "",
          SERVER + "test_a_label_that_is_removed_during_the_write_is_set_again"),
    Guard("catalog-touch", REDIS + "strings.py", '("GETRANGE", name, 0, 0)', '("EXISTS", name)',
          SERVER + "test_a_touch_or_a_get_refreshes_object_and_label_and_a_listing_refreshes_no_object"),
    Guard("catalog-left-count", "connectors/catalog.py", "return left", "return 0", FOLDER + REPAIRS),
    Guard("catalog-repair-file", DISK + "labels.py", "self.remove(name)", "pass", FOLDER + REPAIRS),
    Guard("catalog-repair-key", REDIS + "store.py", "not _is_label(reply)", "not reply", SERVER + REPAIRS),
    Guard("catalog-race-young", REDIS + "catalog.py", "(entry.written or 0) < too_old", "True", LANDS),
    Guard("catalog-race-old", REDIS + "catalog.py", '("UNLINK", key.name))', '("UNLINK", key.name, key.object))',
          LANDS),
    Guard("catalog-race-labelled", REDIS + "catalog.py", " | await _read_labelled(node, list(unlabelled))", "",
          SERVER + "test_an_object_that_is_labelled_during_an_erasure_is_not_taken_for_anyones"),
    Guard("catalog-idle-time", REDIS + "catalog.py", "not isinstance(no_touch, StoreError)", "True",
          COMMAND + "test_older_than_deletes_what_it_showed_or_says_that_the_age_is_unknown"),
    Guard("catalog-shared-salted", REDIS + "names.py", "*asyncllm*", "asyncllm:*",
          SERVER + "test_salted_chunks_written_while_sharing_are_ours_and_unlabelled"),
    Guard("catalog-hostile-name", "asyncllm/cli/catalog/usage.py", "label.model.isprintable() and ", "",
          COMMAND + "test_a_hostile_name_stays_one_harmless_cell"),
    Guard("catalog-asks", "asyncllm/cli/catalog/commands.py", "if yes or (", "if True or (",
          COMMAND + "test_rm_shows_what_it_would_delete_and_asks"),
]
# fmt: on
