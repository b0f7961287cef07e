"""The pages in Airflow's UI. They read what tasks recorded, and never reach a cluster."""
