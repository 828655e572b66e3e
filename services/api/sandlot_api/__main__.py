from sandlot_api.main import main

main()
