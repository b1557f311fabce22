CREATE FUNCTION pgmi_export(query text, compression text DEFAULT 'zstd', text_form boolean DEFAULT false)
RETURNS SETOF bytea
LANGUAGE c STRICT VOLATILE SECURITY INVOKER
AS 'MODULE_PATHNAME', 'pgmi_export_wrapper';

COMMENT ON FUNCTION pgmi_export(text, text, boolean)
IS 'Runs a SELECT with the privileges of the caller and returns its rows as pgmi frames';
