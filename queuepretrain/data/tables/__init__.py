"""The one table reader: CSV and its relatives, spreadsheets, JSON and Parquet."""

from queuepretrain.data.tables.columns import Column, Table, choose_columns, image_column, label_column, text_column
from queuepretrain.data.tables.reader import JSON_SUFFIXES, TABLE_SUFFIXES, has_columns, read_table, suffix_of
from queuepretrain.data.tables.records import read_json, table_of_records
from queuepretrain.data.tables.text import clean_caption, decoding_errors, read_text

__all__ = [
    "JSON_SUFFIXES", "TABLE_SUFFIXES", "Column", "Table", "choose_columns", "clean_caption", "decoding_errors",
    "has_columns", "image_column", "label_column", "read_json", "read_table", "read_text", "suffix_of",
    "table_of_records", "text_column",
]  # fmt: skip
